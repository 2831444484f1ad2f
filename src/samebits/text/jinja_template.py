"""One Jinja template, in the environment that transformers provides."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits.errors import InvalidRequestError, StartupError

MAX_CHARACTERS = 1 << 25


class _GenerationTag(Extension):
    """`{% generation %}` marks text for trainers. It renders its body in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line_number)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dump_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` filter would escape HTML and sort keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class JinjaTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _dump_json
        helpers = {
            "raise_exception": _raise_template_error,
            "strftime_now": lambda format: datetime.now().strftime(format),
        }
        try:
            tree = environment.parse(source)
            self.reads_tools = any(name.name == "tools" for name in tree.find_all(nodes.Name))
            literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self.literals = "\0".join(literals)
            self._template = environment.from_string(tree, {**helpers, **special_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"the chat template is invalid at line {error.lineno}: {error}") from None

    def render(self, variables: dict[str, Any]) -> str:
        """The output is bounded, since a template may repeat a long variable for every message."""
        pieces, length = [], 0
        try:
            for piece in self._template.generate(variables):
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    _raise_template_error(f"they make more than {MAX_CHARACTERS} characters")
                pieces.append(piece)
        except Exception as error:  # A template is a program, and the messages are its input.
            message = f"messages: the chat template refused them: {error}"
            raise InvalidRequestError(message, "messages") from None
        return "".join(pieces)
