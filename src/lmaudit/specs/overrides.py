"""Quote values for the command line, in layers that do not import Hydra."""

import json
import re


def quote_value(text: str) -> str:
    """Return `text` as a quoted string in Hydra's grammar. Only backslashes before a quote are doubled."""
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', r"\"") + '"'


def format_value(value: object) -> str:
    """Return a JSON value in Hydra's override grammar."""
    match value:
        case str():
            return (
                value
                if re.fullmatch(r"[A-Za-z./][\w./-]*", value) and value != "null"
                else quote_value(value)
            )
        case list():
            return f"[{','.join(map(format_value, value))}]"
        case dict():
            return f"{{{','.join(f'{key}:{format_value(item)}' for key, item in value.items())}}}"
    return json.dumps(value)
