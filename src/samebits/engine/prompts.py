"""From a text or a chat to the tokens of a prompt."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

from samebits.client_json import Json
from samebits.conversation import Conversation, Message, ToolCall
from samebits.engine.model_info import ModelInfo
from samebits.errors import InvalidRequestError
from samebits.text.chat_template import ChatTemplate
from samebits.text.dialects import END_THINK, THINK, ReplyStyle
from samebits.text.history import REASONING_FIELDS, get_reasoning
from samebits.text.tokenizer import Tokenizer
from samebits.text.tool_prompt import format_open_calls

type Prompt = str | list[int] | Conversation

MAX_TOKENIZED = 262_144  # Tokens in a text that need not fit the context.
SLICE_BYTES = 65_536
USUAL_TOKEN_BYTES, MOST_TOKEN_CHARACTERS = 4, 16  # On average over a long text.
CUT_TOKENS = 64  # More than a cut adds.
REPLACEMENT_CHARACTER = "\ufffd"


class Encoded(NamedTuple):
    ids: list[int]
    text: str | None = None  # What was tokenized, if anything was.


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"


def encode(
    model: ModelInfo, prompt: Prompt, add_special_tokens: bool | None, must_fit: bool = False
) -> Encoded:
    """With `must_fit`, a text far too long for the context is refused early. The caller checks the rest."""
    if isinstance(prompt, list):
        return Encoded(prompt)
    if isinstance(prompt, Conversation) and prompt.prompt_token_ids is not None:
        return Encoded(prompt.prompt_token_ids)
    tokenizer = model.need_tokenizer(param := field_of(prompt))
    text = prompt if isinstance(prompt, str) else _render(tokenizer, prompt)
    limit = model.max_seq_len if must_fit else max(model.max_seq_len, MAX_TOKENIZED)
    _check_size(tokenizer, text, limit, param)
    if isinstance(prompt, str):
        ids = tokenizer.encode(text, add_special_tokens is not False)
    else:  # A chat template writes its own special tokens.
        ids, text = tokenizer.encode_chat(text, bool(add_special_tokens))
    if len(ids) > limit and not must_fit:
        _refuse(text, limit, param)
    return Encoded(ids, text)


def reply_style(model: ModelInfo, chat: Conversation, prompt_ids: list[int]) -> ReplyStyle:
    template, names = model.tokenizer and model.tokenizer.template, frozenset(chat.callable_tools)
    form = template.tool_format if template and names else None
    if names and not form:
        message = "tools: the chat template writes calls in no known format; set tool_parser"
        raise InvalidRequestError(message, "tools")
    style = ReplyStyle(tool_format=form, tool_names=names, must_call=chat.must_call)
    if not template:
        return style
    final, field = _resolve_continuation(template, chat)
    if field == "tool_calls" and form and final.tool_calls:
        call = final.tool_calls[-1]
        return replace(
            style, prefill=format_open_calls([_dump_open_call(call)], form), continued_call_id=call.id or ""
        )
    if field in REASONING_FIELDS and template.thinks:
        return replace(style, may_think=True, is_thinking=True, prefill=str(get_reasoning(dict(final))))
    if field == "content" and final.role == "assistant":
        style = replace(style, prefill=final.content)
    if not template.thinks:
        return style
    # A token is at least one byte, so these cover the prefill and a tag before it.
    tail_ids = prompt_ids[-len(style.prefill.encode(errors="replace")) - 16 :]
    return _set_reasoning_state(
        style, model.need_tokenizer("messages").decode(tail_ids), template.always_thinks
    )


def _set_reasoning_state(style: ReplyStyle, prompt_tail: str, always_thinks: bool) -> ReplyStyle:
    """A template opens `<think>` to make a model reason, and closes it to prevent that. So can a prefill."""
    text = style.prefill.lstrip()
    template_tail = prompt_tail.rstrip().removesuffix(text.rstrip()).rstrip()
    is_closed = template_tail.endswith(END_THINK) and not text
    if (
        text.startswith(THINK)
        or template_tail.endswith(THINK)
        or (always_thinks and not text and not is_closed)
    ):
        reasoning, end_tag, content = text.removeprefix(THINK).partition(END_THINK)
        if end_tag:
            return replace(style, prefill=content.lstrip("\n"))
        return replace(style, may_think=True, is_thinking=True, prefill=reasoning)
    return replace(style, may_think=THINK.startswith(text) and not is_closed)


def _resolve_continuation(template: ChatTemplate, chat: Conversation) -> tuple[Message, str | None]:
    """The final message and its continued field, without the U+FFFD of a truncated UTF-8 sequence."""
    final = chat.messages[-1]
    if not chat.continue_final_message or final.role != "assistant":
        return final, _resolve_continued_field(template, chat, final)
    # Content can follow a call, so it may be truncated although the call is the continued field.
    final = final.model_copy(update={"content": final.content.removesuffix(REPLACEMENT_CHARACTER)})
    if _resolve_continued_field(template, chat, final) in REASONING_FIELDS:
        texts = {name: text for name, text in final if name in REASONING_FIELDS and isinstance(text, str)}
        update = {name: text.removesuffix(REPLACEMENT_CHARACTER) for name, text in texts.items()}
        final = final.model_copy(update=update)
    return final, _resolve_continued_field(template, chat, final)


def _resolve_continued_field(template: ChatTemplate, chat: Conversation, final: Message) -> str | None:
    """With `continue_final_message: true`, it is the last field that a reply had reached."""
    if isinstance(chat.continue_final_message, str):
        return chat.continue_final_message
    if not chat.continue_final_message:
        return None
    if final.role != "assistant":
        return "content"
    if (
        final.tool_calls
        and template.tool_format
        and final.tool_calls[-1].function.name in chat.callable_tools
    ):
        return "tool_calls"
    reasoning = get_reasoning(dict(final))
    is_reasoning = template.thinks and isinstance(reasoning, str) and reasoning and not final.content
    return "reasoning_content" if is_reasoning else "content"


def _dump_open_call(call: ToolCall) -> Json:
    arguments = call.function.get_arguments_text().removesuffix(REPLACEMENT_CHARACTER)
    return {"function": {"name": call.function.name, "arguments": arguments}}


def _may_precede_reasoning(message: Message) -> bool:
    """Whether `message` is a reply that was truncated before the first character of its reasoning."""
    has_other_fields = message.tool_calls or get_reasoning(dict(message))
    return message.role == "assistant" and not has_other_fields and THINK[:-1].startswith(message.content)


def _render(tokenizer: Tokenizer, chat: Conversation) -> str:
    final, field = _resolve_continuation(template := tokenizer.need_template(), chat)
    messages = [message.model_dump(exclude_none=True) for message in (*chat.messages[:-1], final)]
    if field == "tool_calls" and final.tool_calls:
        messages[-1]["tool_calls"][-1] = _dump_open_call(final.tool_calls[-1])
    variables, tools = {"documents": chat.documents} | chat.chat_template_kwargs, chat.tools or None
    history = messages[:-1]
    if chat.continue_final_message is True and template.thinks and history and _may_precede_reasoning(final):
        # Qwen3's template would close an empty thought before the content, so the turn restarts instead.
        text = tokenizer.render_chat(history, True, variables, tools, False)
        if not (final.content and text.rstrip().endswith(THINK)):
            return text + final.content
    return tokenizer.render_chat(messages, chat.add_generation_prompt, variables, tools, field or False)


def _check_size(tokenizer: Tokenizer, text: str, limit: int, param: str) -> None:
    """Tokenizing takes 200 bytes a character, so slices are counted until the rest could well fit."""
    if len(text) > MOST_TOKEN_CHARACTERS * max(limit, SLICE_BYTES):
        _refuse(text, limit, param)
    try:
        rest, room = memoryview(text.encode()), limit
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{param}: holds half of a surrogate pair", param) from None
    while len(rest) > max(SLICE_BYTES, USUAL_TOKEN_BYTES * room):
        part, rest = str(rest[:SLICE_BYTES], "utf-8", "ignore"), rest[SLICE_BYTES:]
        if (room := room - len(tokenizer.encode(part, False)) + CUT_TOKENS) < 0:
            _refuse(text, limit, param)


def _refuse(text: str, limit: int, param: str) -> NoReturn:
    message = f"{param}: {len(text)} characters cannot fit in {limit} tokens"
    raise InvalidRequestError(message, param, "context_length_exceeded")
