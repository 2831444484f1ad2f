"""YAML as people write it. A fault is reported with its line."""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from samebits.errors import StartupError

# Before a comment, at the end of a line or after a colon. Tabs that indent a key remain an error.
# Text copied from a web page may have a no-break space there.
_HARMLESS_TABS = re.compile(r"(?<![ \t])[ \t]+(?=#|[\r\n\0])|(?<=[:,])[ \t\xa0]+")

# PyYAML's words, and their usual cause. These show only further on than where the fault is.
_LEFT_OPEN = {
    "could not find expected ':'": "it must have the form `name: value`, with a space after the colon",
    "found unexpected end of stream": "a quote is not closed",
    "expected ',' or": "a bracket is not closed, or a comma is missing",
}
_MISPLACED = {
    "character '\\t'": "a tab cannot indent YAML; use spaces",
    "cannot start any token": "it starts with a sign that YAML reserves; put a value like that in quotes",
    "mapping values are not allowed": "it is indented too far, a value with a colon needs quotes, "
    "or the line before lacks `name: `",
    "expected <block end>": "it is not indented like the lines above, or has text after a closing quote",
    "escape": "in double quotes a backslash starts an escape; use single quotes",
    "another document": "--- starts a second document, and only one is read",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, source: bytes | str) -> None:
        super().__init__(source)  # This decodes all of it, by its byte-order mark.
        self.buffer: str = _HARMLESS_TABS.sub(lambda space: " " * len(space[0]), self.buffer)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let a repeated key silently replace the first."""
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> Any:
        is_text = re.match(r"[-+]?0\d|.*:", node.value)
        return node.value if is_text else self.construct_yaml_int(node)


# PyYAML follows YAML 1.1, where 010 is 8, 1:30 is 90, a tag like 2024-01-02 is a date, and 1e9 is text.
# What is left as text, the schema reads by the setting's type.
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^\d+\.?\d*[eE][-+]?\d\d?$"), list("0123456789")
)


def parse_yaml(source: bytes | str, name: object = "a flag's YAML") -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line, cause = _diagnose(error)
    except yaml.reader.ReaderError as error:
        before = source[: error.position]
        line = 1 + (before.count(b"\n") if isinstance(before, bytes) else before.count("\n"))
        cause = f"{error.reason}; save it as UTF-8"
    except RecursionError:
        raise StartupError(f"{name}: it is nested too deep") from None
    except ValueError as error:  # A number with thousands of digits, say.
        raise StartupError(f"{name}: {error}") from None
    raise StartupError(f"{name}, line {line}: {cause}")


def _diagnose(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    problem = str(error.problem)
    for causes, mark in ((_LEFT_OPEN, error.context_mark), (_MISPLACED, error.problem_mark)):
        for words, cause in causes.items():
            if mark and words in problem:
                return mark.line + 1, cause
    return error.problem_mark.line + 1 if error.problem_mark else 1, problem


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise StartupError(f"cannot read the settings: {error}") from None
    if not isinstance(values, dict | None):
        raise StartupError(
            f"{path} must hold settings as lines of `name: value`, with a space after the colon"
        )
    return values or {}


def locate(path: Path, setting: str) -> str | None:
    """The file and line of a setting such as `a.b`, or of as much of it as the file has."""
    if not path.is_file():  # A pipe cannot be read again.
        return None
    place = None
    with contextlib.suppress(OSError, yaml.YAMLError):  # It may have changed since it was read.
        node = yaml.compose(path.read_bytes(), _Loader)
        for name in setting.split("."):
            pairs = node.value if isinstance(node, yaml.MappingNode) else ()
            key, node = next((pair for pair in pairs if pair[0].value == name), (None, None))
            place = f"{path}, line {key.start_mark.line + 1}" if key else place
    return place
