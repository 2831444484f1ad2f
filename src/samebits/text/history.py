"""Rewrites of a conversation's messages that precede the chat template."""

from samebits.client_json import Json

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # In order of precedence.


def get_reasoning(message: Json) -> object:
    return next((message[field] for field in REASONING_FIELDS if message.get(field) is not None), None)


def normalize_message(message: Json) -> Json:
    """Omit null fields, and give the reasoning both names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if (reasoning := get_reasoning(message)) is None:
        return message
    return {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def repair_history(messages: list[Json], is_single_call: bool) -> list[Json]:
    """Rewrite the replies that a model can generate but that some templates reject.

    Llama 3 templates take one tool call per message. Mistral templates reject an empty reply, and require
    a text reply between a tool call and the next user message.
    """
    blank_reply = {"role": "assistant", "content": " "}
    repaired: list[Json] = []
    awaits_text_reply = False
    for message in messages:
        role, calls = message.get("role"), message.get("tool_calls")
        if role == "user" and awaits_text_reply and not is_single_call:
            repaired.append(blank_reply)
        if role != "tool":
            awaits_text_reply = bool(calls)
        if calls and is_single_call:
            repaired.append(message | {"tool_calls": calls[:1]})
            repaired += [{"role": role, "content": "", "tool_calls": [call]} for call in calls[1:]]
        elif role == "assistant" and not calls and not message.get("content"):
            repaired.append(message | blank_reply)
        else:
            repaired.append(message)
    return repaired
