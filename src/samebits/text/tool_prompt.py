"""Tools and tool calls as prompt text, where the chat template cannot render them."""

import itertools
import json

from samebits.client_json import Json
from samebits.text.dialects import ToolFormat

TOOLS_HEADER = "You can call these functions:"


def spell_out(messages: list[Json], tools: list[Json], form: ToolFormat) -> list[Json]:
    spelled: list[Json] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # They become one message: many such templates insist that the two sides take turns.
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            spelled.append({"role": "user", "content": _join(*results)})
            continue
        for message in map(dict, run):
            calls = _write_calls([call["function"] for call in message.pop("tool_calls", ())], form)
            spelled.append(message | {"content": _join(message.get("content", ""), calls)})
    if not tools:
        return spelled
    system = spelled.pop(0)["content"] if spelled and spelled[0]["role"] == "system" else ""
    return [{"role": "system", "content": _join(system, _describe(tools, form))}, *spelled]


def merge_into_user_turns(messages: list[Json]) -> list[Json]:
    """For a template that has no system role, or that requires alternating roles."""
    merged: list[Json] = []
    for is_input, run in itertools.groupby(messages, lambda message: message["role"] in ("system", "user")):
        if is_input:
            merged.append({"role": "user", "content": _join(*(message["content"] for message in run))})
        else:
            merged += run
    return merged


def format_open_calls(calls: list[Json], form: ToolFormat, follows_content: bool = False) -> str:
    """The text of `calls` up to the end of the last one's arguments, which may be incomplete JSON text."""
    *complete, last = (call["function"] for call in calls)
    arguments = last["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    head = f'{{"name": {json.dumps(last["name"], ensure_ascii=False)}, "{form.arguments_key}": '
    body = "".join(form.separator).join([*(_format_call(call, form) for call in complete), head + arguments])
    marker = "" if form.is_bare and not follows_content else form.marker
    return "".join((form.content_separator if follows_content else "", marker, *form.opening, body))


def _describe(tools: list[Json], form: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _write_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}], form)
    return f"{TOOLS_HEADER}\n{listed}\n\nTo call one, write:\n{example}"


def _write_calls(calls: list[Json], form: ToolFormat) -> str:
    if not calls:
        return ""
    body = "".join(form.separator).join(_format_call(call, form) for call in calls)
    return "".join(("" if form.is_bare else form.marker, *form.opening, body, *form.closing))


def _format_call(call: Json, form: ToolFormat) -> str:
    return json.dumps({"name": call["name"], form.arguments_key: call["arguments"]}, ensure_ascii=False)


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
