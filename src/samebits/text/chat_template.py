"""Renders a conversation with a model's chat templates, as transformers' `apply_chat_template` does."""

from collections.abc import Iterator
from typing import Any

from samebits.client_json import Json
from samebits.errors import InvalidRequestError
from samebits.text.dialects import END_THINK, HERMES, THINK, TOOL_FORMATS, detect_tool_format
from samebits.text.history import REASONING_FIELDS, normalize_message, repair_history
from samebits.text.jinja_template import JinjaTemplate
from samebits.text.tool_prompt import TOOLS_HEADER, format_open_calls, merge_into_user_turns, spell_out

_END_MARKER = "END_OF_THE_UNFINISHED_MESSAGE"


class ChatTemplate:
    def __init__(
        self,
        sources: str | dict[str, str],
        special_tokens: dict[str, str],
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        """`sources` is one template, or several by name. Only `default` and `tool_use` are selected."""
        self._sources = {"default": sources} if isinstance(sources, str) else sources
        used = {name: self._sources[name] for name in ("default", "tool_use") if name in self._sources}
        self._templates = {name: JinjaTemplate(source, special_tokens) for name, source in used.items()}
        self.source = next(iter(used.values()), None)
        self._takes_tools = "tool_use" in used or any(item.reads_tools for item in self._templates.values())
        detected = detect_tool_format([*used.values()][-1]) if self._takes_tools else HERMES
        self.tool_format = TOOL_FORMATS.get(tool_parser, detected)
        has_tags = any(THINK in source or END_THINK in source for source in used.values())
        self.thinks = has_tags if reasoning_parser == "auto" else reasoning_parser != "none"
        self.always_thinks = reasoning_parser == "deepseek-r1"
        # JSON data for the fingerprint. The two parsers also affect prompts and grammars.
        self.identity = {
            "templates": used,
            "tool_parser": self.tool_format and self.tool_format.name,
            "reasoning_parser": "deepseek-r1" if self.always_thinks else "qwen3" if self.thinks else "none",
        }

    def select_template(self, tools: list[Json] | None) -> JinjaTemplate:
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            names = ", ".join(sorted(self._sources))
            message = f"messages: none of the chat templates ({names}) is named default; set chat_template"
            raise InvalidRequestError(message, "messages")
        return self._templates[name]

    def render(
        self,
        messages: list[Json],
        add_generation_prompt: bool,
        variables: dict[str, Any],
        tools: list[Json] | None = None,
        continue_final_message: bool | str = False,
    ) -> str:
        """`continue_final_message` names the field of the final message to continue; True is `content`."""
        messages = list(map(normalize_message, messages))
        if not continue_final_message:
            return self._render_messages(messages, add_generation_prompt, variables, tools)
        field = "content" if continue_final_message is True else continue_final_message
        return self._render_continuation(messages, field, variables, tools)

    def _render_messages(
        self,
        messages: list[Json],
        add_generation_prompt: bool,
        variables: dict[str, Any],
        tools: list[Json] | None,
    ) -> str:
        template = self.select_template(tools)
        variables = {"tools": tools, "documents": None} | variables
        variables["add_generation_prompt"] = add_generation_prompt
        errors = []
        for variant in self._generate_variants(messages, tools):
            try:
                text = template.render(variables | {"messages": variant})
            except InvalidRequestError as error:
                errors.append(error)
                continue
            if self._takes_tools or not tools or TOOLS_HEADER in text:
                return text
        message = "tools: the chat template omits the message that lists them"
        raise errors[0] if errors else InvalidRequestError(message, "tools")

    def _generate_variants(self, messages: list[Json], tools: list[Json] | None) -> Iterator[list[Json]]:
        """The conversation, and then equivalent forms for a template that rejects the previous form."""
        uses_tools = tools or any("tool_calls" in message for message in messages)
        if uses_tools and self.tool_format and not self._takes_tools:
            yield (messages := spell_out(messages, tools or [], self.tool_format))
            messages = merge_into_user_turns(messages)
        yield messages
        is_single_call = bool(self.tool_format and self.tool_format.is_bare)
        if (repaired := repair_history(messages, is_single_call)) != messages:
            yield repaired

    def _render_continuation(
        self, messages: list[Json], field: str, variables: dict[str, Any], tools: list[Json] | None
    ) -> str:
        """The prompt up to the end of `field` in the final message."""
        *history, final = messages

        def render_until(marked_field: str, marker: str) -> tuple[str, str, str]:
            if not isinstance(value := final.get(marked_field), str):
                return "", "", ""
            aliases = REASONING_FIELDS if marked_field in REASONING_FIELDS else (marked_field,)
            marked = final | {alias: value + marker for alias in aliases if final.get(alias) == value}
            if field == "tool_calls":
                del marked[field]
            return self._render_messages([*history, marked], False, variables, tools).rpartition(_END_MARKER)

        if field == "tool_calls" and self.tool_format and final.get(field):
            text, found, _ = render_until("content", _END_MARKER)
            if found:
                return text + format_open_calls(final[field], self.tool_format, bool(final["content"]))
        else:
            # The space after the marker shows whether the template trims this field.
            text, found, remainder = render_until(field, _END_MARKER + " ")
            if found:
                return text if remainder.startswith(" ") else text.rstrip()
        if field in REASONING_FIELDS and self.thinks and isinstance(final.get(field), str):
            # The template drops reasoning from messages, so it follows the generation prompt instead.
            text = self._render_messages(history, True, variables, tools)
            return text + ("" if text.rstrip().endswith(THINK) else f"{THINK}\n") + str(final[field])
        message = f"continue_final_message: the chat template does not render {field} of the final message"
        raise InvalidRequestError(message, "continue_final_message")
