"""Reads YAML as people write it, and says what is wrong with it in their terms."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from jaxrt.errors import InputError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads numbers as YAML 1.2 does: `1e-3` is one, and `010` is ten."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: Any) -> Any:
        if ":" in node.value:  # YAML 1.1 reads `1:30` in base 60.
            return node.value
        return int(node.value) if node.value.lstrip("+-").isdecimal() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


_SYNTAX_HINTS = {
    "\xa0": "That line has a no-break space, as pasted text can. Use an ordinary one.",
    "but got '['": 'Between brackets or braces, a spec needs quotes: "f32[B,T,80]".',
    "character '\\t'": "YAML takes no tabs here. Use spaces.",
}


def read_yaml(path: Path) -> Any:
    """The content of a config file. Raises `InputError` with the file and the cause."""
    try:
        data = path.read_bytes()
        return yaml.load(data, _Loader)  # From bytes, its errors quote the line.
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{path} is not UTF-8 text (at position {error.position}). Save it as UTF-8."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        hint = next((f"\n{hint}" for sign, hint in _SYNTAX_HINTS.items() if sign in str(error)), "")
        hint = hint or _after_colon(data)
        cause = str(error).replace('in "<byte string>",', "at")
        raise InputError(f"{path} is not valid YAML: {cause}{hint}") from None


def read_value(text: str) -> Any:
    """What `text` would be as the value of a key, or `text` itself if it is not YAML."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text


def _after_colon(data: bytes) -> str:
    """A hint for a key with a no-break space after it, which the parser trips over only on a later line."""
    for number, line in enumerate(data.splitlines(), 1):
        if ":\xa0".encode() in line.partition(b"#")[0]:
            return f"\nLine {number} has a no-break space, as pasted text can. Use an ordinary one."
    return ""
