"""The openai client against a real server. It validates no reply unless asked, so these tests ask."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import MESSAGES, P5


class Colour(pydantic.BaseModel):
    name: Literal["red", "green"]


class Fruit(pydantic.BaseModel):
    name: Literal["fig", "plum"]
    colour: Colour
    pips: int | None = pydantic.Field(ge=0, le=9)


CHAT = {"model": "m", "messages": MESSAGES, "seed": 3, "max_completion_tokens": 150}
TOOLS = [openai.pydantic_function_tool(Fruit, name="pick")]
CALL = CHAT | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


def test_parse_plain_and_streamed(server):
    completions = server.openai.chat.completions
    parsed = completions.parse(**CHAT, response_format=Fruit).choices[0].message.parsed
    assert isinstance(parsed, Fruit)
    with completions.stream(**CHAT, response_format=Fruit) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**CHAT | {"max_completion_tokens": 3}, response_format=Fruit)


def test_a_call_through_the_stream_helper_and_back(server):
    completions = server.openai.chat.completions
    reply = completions.create(**CALL)
    (plain,) = ChatCompletion.model_validate(reply.to_dict()).choices
    with completions.stream(**CALL) as stream:
        chunks = [ChatCompletionChunk.model_validate(e.chunk.to_dict()) for e in stream if e.type == "chunk"]
        (streamed,) = stream.get_final_completion().choices
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [bool(call.id or call.function.name) for call in deltas] == [True] + [False] * (len(deltas) - 1)
    assert len(deltas) > 5
    for choice in (plain, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.id, call.function.name) == (plain.message.tool_calls[0].id, "pick")
        assert Fruit.model_validate_json(call.function.arguments) == (
            streamed.message.tool_calls[0].function.parsed_arguments
        )
        chat = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Picked."}]
        again = CALL | {"messages": chat, "tool_choice": "none", "max_completion_tokens": 40}
        (answer,) = completions.create(**again).choices
        assert (bool(answer.message.content), answer.message.tool_calls) == (True, None)


def test_auto_is_not_required(server):
    request = CALL | {"tool_choice": "auto", "temperature": 0, "max_completion_tokens": 8}
    (choice,) = server.openai.chat.completions.create(**request).choices
    assert (bool(choice.message.content), choice.message.tool_calls) == (True, None)


def test_the_async_client(server):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="secret-key") as client:
            parsed, chunks, models = await asyncio.gather(
                client.chat.completions.parse(**CALL),
                client.completions.create(model="m", prompt=P5, seed=-1, stream=True),
                client.models.list(),
            )
            return parsed, "".join([chunk.choices[0].text async for chunk in chunks]), models

    parsed, text, models = asyncio.run(ask())
    assert isinstance(parsed.choices[0].message.tool_calls[0].function.parsed_arguments, Fruit)
    assert text == server.complete(prompt=P5, seed=-1)["choices"][0]["text"]
    assert [(model.id, model.object) for model in models.data] == [("m", "model")]


def test_a_bad_schema_is_an_error_that_is_not_retried(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        server.openai.chat.completions.create(**CHAT, response_format=form)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert (caught.value.param, caught.value.code) == ("response_format", None)


def test_the_optional_fields_of_the_specification(server):
    bookkeeping = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto"}
    bookkeeping |= {"prompt_cache_key": "k", "safety_identifier": "s"}
    nulls = dict.fromkeys(["tools", "tool_choice", "response_format", "stop", "n", "top_logprobs", "audio"])
    body = CHAT | {"max_completion_tokens": 4}
    tagged = {"messages": [MESSAGES[0] | {"type": "text", "name": "Ada"}]}
    expected = server.complete(**body)
    assert server.complete(**body | bookkeeping | nulls | tagged)["choices"] == expected["choices"]
    assert expected["choices"][0]["message"].keys() == {"role", "content", "refusal"}

    *chunks, last = server.stream(
        **body, stream_options={"include_usage": True, "include_obfuscation": False}
    )
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], expected["usage"]["total_tokens"])


def test_a_function_may_have_no_parameters_and_a_schema_may_be_left_out(server):
    tools = [{"type": "function", "function": {"name": "rest"}}]
    reply = server.openai.chat.completions.create(**CHAT, tools=tools, tool_choice=tools[0])
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {}
    form = {"type": "json_schema", "json_schema": {"name": "anything"}}
    reply = server.openai.chat.completions.create(**CHAT | {"max_completion_tokens": 2}, response_format=form)
    assert reply.choices[0].message.content.startswith("{")
