"""Bound the size of a user's YAML file before any library expands its aliases or recurses into it."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from lmaudit.errors import UserError

MAX_DEPTH = 32
MAX_NODES = 10_000


@dataclass
class _Subtree:
    anchor: str | None
    node_count: int = 1
    depth: int = 0


def check_yaml_limits(path: Path, text: str) -> None:
    """Raise UserError if `text`, with its aliases expanded, exceeds `MAX_DEPTH` or `MAX_NODES`.

    Only the parser's events are read, so time and memory are linear in `text`.
    """
    stack, anchors = [_Subtree(None)], dict[str | None, _Subtree]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Subtree(event.anchor))
            # An alias to an enclosing collection expands without end.
            anchors[event.anchor] = _Subtree(None, depth=MAX_DEPTH + 1)
        elif isinstance(event, yaml.CollectionEndEvent | yaml.NodeEvent):
            if isinstance(event, yaml.AliasEvent):
                child = anchors.get(event.anchor, _Subtree(None))
            else:
                child = _Subtree(event.anchor) if isinstance(event, yaml.NodeEvent) else stack.pop()
                anchors[child.anchor] = child
            stack[-1].node_count += child.node_count
            stack[-1].depth = max(stack[-1].depth, child.depth + 1)
        if len(stack) - 2 + stack[-1].depth > MAX_DEPTH:
            raise UserError(
                f"{path} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it."
            )
        if stack[-1].node_count > MAX_NODES:
            raise UserError(
                f"{path} has more than {MAX_NODES:,} keys and values with its aliases expanded, which is the "
                "limit. Remove nested aliases, or use a glob in place of a long list of paths."
            )
