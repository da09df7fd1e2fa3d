"""Keep the characters of string settings that Hydra or YAML would parse as a number, a boolean or null.

The specs' annotations say which settings are strings. On the command line such a value is quoted before
Hydra parses it. A user's YAML file is not rewritten, so a value that would change is refused there.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

import yaml
from antlr4 import CommonTokenStream, InputStream
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser
from omegaconf._utils import get_yaml_loader

from lmaudit.cli.yaml_limits import check_yaml_limits
from lmaudit.errors import UserError
from lmaudit.specs import Spec
from lmaudit.specs.overrides import quote_value

type SettingPath = tuple[str, ...]

_NUMERIC_FUNCTIONS = {"int", "float", "bool", "range", "interval"}
# How many components of a path precede the name of a run's setting, in each section of a study.
_STUDY_PREFIX_LENGTHS = {"settings": 2, "grid": 2, "arms": 3}


@dataclass(frozen=True)
class Schema:
    groups: Mapping[str, type[Spec]]
    load_command_specs: Callable[[], Sequence[type[Spec]]]
    """Return the specs that declare the command's top-level settings. It imports the command's module."""

    def get_types(self, path: SettingPath) -> set[Any]:
        """Return the types that the setting at `path`, or an item of it, accepts; none if it is unknown."""
        if len(path) > 1 and path[0] == "study":
            path = path[_STUDY_PREFIX_LENGTHS.get(path[1], 0) :]
        if not path:
            return set()
        first, *rest = ".".join(path).split(".")
        if first == "output_dir":
            return {str}
        if first in self.groups:
            # Without a field, the value is the name of a preset.
            types = {self.groups[first]} if rest else {str, NoneType}
        else:
            types = {spec for spec in self.load_command_specs() if not spec.group}
            rest = [first, *rest]
        for name in rest:
            types = {leaf for parent in types for leaf in _get_child_types(parent, name)}
        return types

    def is_misparsed(self, path: SettingPath, value: Any) -> bool:
        """True if the setting is a string, and `value` is neither a string nor a null that it accepts."""
        if isinstance(value, str):
            return False
        types = self.get_types(path)
        return str in types and not types & {int, float, bool, type(value)}


def _get_child_types(parent: Any, name: str) -> Iterator[Any]:
    if get_origin(parent) in (dict, Mapping):
        yield from _flatten_annotation(get_args(parent)[1])
    elif isinstance(parent, type) and issubclass(parent, Spec) and name in parent.model_fields:
        yield from _flatten_annotation(parent.model_fields[name].annotation)


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the members of unions and the item types of sequences."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _flatten_annotation(annotation.__value__)
    elif origin in (None, dict, Mapping, Literal):
        yield annotation
    else:
        for argument in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from _flatten_annotation(argument)


def quote_strings(override: str, schema: Schema) -> str:
    """Return `override`, which must be valid in Hydra's grammar, with its misparsed strings in quotes."""
    tree = OverrideParser(CommonTokenStream(OverrideLexer(InputStream(override)))).override()
    if tree.value() is None:
        return override
    parser, quoted = OverridesParser.create(), override
    nodes = list(_walk_override(tree.value(), tuple(re.split("[./]", tree.key().getText()))))
    for path, node in reversed(nodes):
        text = node.getText().strip()
        if isinstance(node, OverrideParser.DictKeyContext):
            key = parser.parse_rule(text, "dictKey")
            if not isinstance(key, str) and str(key) != text:
                raise UserError(
                    f"Hydra would read the key {text} in {override} as {key}, and takes no quotes around a "
                    f"key. Set it separately: ++{'.'.join(path)}.{text}=VALUE"
                )
            continue
        value = parser.parse_rule(text, "primitive")
        if isinstance(value, int | float | None) and schema.is_misparsed(path, value):
            quoted = quoted[: node.start.start] + quote_value(text) + quoted[node.stop.stop + 1 :]
            if value is None:
                setting = ".".join(path)
                raise UserError(
                    f"{setting} cannot be null. For the text {text}, write it as: {shlex.quote(quoted)}"
                )
    return quoted


def _walk_override(node: Any, path: SettingPath) -> Iterator[tuple[SettingPath, Any]]:
    """Yield each scalar and dictionary key of Hydra's parse tree, from left to right."""
    if isinstance(node, OverrideParser.PrimitiveContext):
        yield path, node
    elif isinstance(node, OverrideParser.DictKeyValuePairContext):
        yield path, node.dictKey()
        yield from _walk_override(node.element(), (*path, node.dictKey().getText().strip()))
    elif isinstance(node, OverrideParser.FunctionContext):
        if node.ID().getText() not in _NUMERIC_FUNCTIONS:
            positional_count = len(node.element()) - len(node.argName())
            for argument in node.element()[:positional_count]:
                yield from _walk_override(argument, path)
    elif isinstance(node, OverrideParser.ListContainerContext):
        for item in node.element():
            yield from _walk_override(item, _get_item_path(path, bool(item.dictContainer())))
    else:
        for child in getattr(node, "children", None) or ():
            yield from _walk_override(child, path)


def _get_item_path(path: SettingPath, is_mapping: bool) -> SettingPath:
    """A mapping in the list of a grid's axis names a run's settings in full."""
    return ("study", "settings") if is_mapping and path[:2] == ("study", "grid") else path


def check_config_files(config_dir: Path, overrides: Sequence[str], schema: Schema) -> None:
    """Check the files that `overrides` name, and those that these name in turn."""
    unchecked = {path for depth in range(3) for path in config_dir.glob("*/" * depth + "*.yaml")}
    texts = [" ".join(overrides)]
    while texts:
        text = texts.pop()
        names = {word.removesuffix(".yaml") for word in re.findall(r"[\w.-]+", text)}
        for path in sorted(path for path in unchecked if path.stem in names or "glob(" in text):
            unchecked.remove(path)
            # Hydra reports a file that cannot be parsed, if it is used.
            with suppress(UnicodeDecodeError, yaml.YAMLError):
                texts.append(path.read_text("utf-8"))
                check_yaml_limits(path, texts[-1])
                _check_config_file(path, texts[-1], path.relative_to(config_dir).parent.parts, schema)


def _check_config_file(file: Path, text: str, package: SettingPath, schema: Schema) -> None:
    if header := re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", text):
        package = tuple(part for part in header[1].split(".") if part != "_global_")
    loader = get_yaml_loader()(text)
    for path, node, is_key in _walk_yaml(loader.get_single_node(), package):
        value = loader.construct_object(node)
        # The specs convert a number back to the same text, if it was written in its shortest form.
        if isinstance(value, str) or (type(value) in (int, float) and str(value) == node.value):
            continue
        if (is_key and path[0] in schema.groups) or (not is_key and schema.is_misparsed(path, value)):
            raise UserError(
                f"In {file}, line {node.start_mark.line + 1}, YAML reads {node.value or 'nothing'} as "
                f'{value}, but {".".join(path)} needs a string. Put it in quotes: "{node.value}"'
            )


def _walk_yaml(node: yaml.Node | None, path: SettingPath) -> Iterator[tuple[SettingPath, yaml.Node, bool]]:
    """Yield (path, node, whether it is a key) for each scalar."""
    if isinstance(node, yaml.ScalarNode):
        yield path, node, False
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk_yaml(item, _get_item_path(path, isinstance(item, yaml.MappingNode)))
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if key.value == "<<":
                yield from _walk_yaml(value, path)
            elif isinstance(key, yaml.ScalarNode):
                if path:
                    yield path, key, True
                yield from _walk_yaml(value, (*path, key.value))
