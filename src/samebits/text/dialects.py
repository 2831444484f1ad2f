"""How each family of models writes its tool calls and its thoughts."""

from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `marker opening call (separator call)* closing`, and each is a JSON object."""

    name: str  # Its value of the setting `tool_parser`.
    marker: str
    opening: tuple[str, ...] = ()
    separator: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    content_separator: str = ""  # Between the content and the marker.
    is_bare: bool = False  # A call starts the reply and needs no marker. The template takes only one back.
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def punctuation(self) -> tuple[str, ...]:
        parts = (self.marker, *self.opening, *self.separator, *self.closing)
        return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


HERMES = ToolFormat(
    "hermes",
    "<tool_call>",
    ("\n",),
    ("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    ("\n", "</tool_call>"),
    content_separator="\n",
)
LLAMA3 = ToolFormat(
    "llama3_json", "<|python_tag|>", separator=("; ",), arguments_key="parameters", is_bare=True
)
# Its templates refuse an id that is not nine letters or digits.
MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", ("[",), (", ",), ("]",), id_prefix="", id_length=9)

TOOL_FORMATS = {"hermes": HERMES, "qwen3": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL}
# These have the same markers as a format above, and something other than JSON between them.
_FOREIGN = ("<function=", "<arg_key>", "[ARGS]")


def detect_tool_format(template: str) -> ToolFormat | None:
    if any(sign in template for sign in _FOREIGN):
        return None
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA3
    # A template that lists tools but renders no calls has no format to conflict with the default.
    default = None if "tool_calls" in template else HERMES
    return next((form for form in (HERMES, MISTRAL) if form.marker in template), default)


@dataclass(frozen=True)
class ReplyStyle:
    """What the replies to one chat may hold, besides plain text."""

    may_think: bool = False
    is_thinking: bool = False  # The prompt has opened the thought.
    tool_format: ToolFormat | None = None  # Set if a tool may be called.
    tool_names: frozenset[str] = frozenset()
    must_call: bool = False
    prefill: str = ""  # With `continue_final_message`: the end of the prompt that the reply continues.
    continued_call_id: str | None = None  # If `prefill` begins a tool call: its id, or "" if it has none.

    @property
    def markers(self) -> tuple[str, ...]:
        """These have to reach the parser, even where they are special tokens."""
        tags = (THINK, END_THINK) if self.may_think else ()
        return tags + (self.tool_format.punctuation if self.tool_format else ())
