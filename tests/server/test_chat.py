import pytest
from live_servers import join_chunks, serving
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import MESSAGES

from samebits import LLM
from samebits.cluster.transcript import Transcript

GREEDY = {"messages": MESSAGES, "temperature": 0, "max_tokens": 40, "logprobs": True}


@pytest.fixture(scope="module")
def server(small_model):
    with serving(small_model, num_threads=1) as running:
        yield running


def test_the_openai_client(server, small_model):
    request = {
        "model": "m",
        "messages": MESSAGES,
        "seed": 4,
        "n": 2,
        "max_completion_tokens": 20,
        "user": "u",
    }
    reply = server.openai.chat.completions.create(**request, logprobs=True, top_logprobs=3)
    ChatCompletion.model_validate(reply.to_dict())
    with LLM(small_model, num_threads=1) as llm:
        expected = llm.chat(MESSAGES, {"temperature": 1, "seed": 4, "n": 2, "max_tokens": 20}).outputs
    assert [choice.message.content for choice in reply.choices] == [output.text for output in expected]
    assert {len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content} == {3}
    with server.openai.chat.completions.stream(**request, logprobs=True, top_logprobs=3) as stream:
        chunks = [
            ChatCompletionChunk.model_validate(event.chunk.to_dict())
            for event in stream
            if event.type == "chunk"
        ]
        merged = stream.current_completion_snapshot.choices
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    for streamed, plain in zip(merged, reply.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", plain.message.content)
        assert streamed.logprobs.to_dict() == plain.logprobs.to_dict()


def test_content_parts_and_the_developer_role(server):
    def tokens(role, content):
        return server.complete(
            messages=[{"role": role, "content": content}], max_tokens=0, return_token_ids=True
        )

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert tokens("developer", parts)["prompt_token_ids"] == tokens("system", "a\nb")["prompt_token_ids"]


def spelled(choice):
    return b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]).decode(errors="replace")


def test_text_and_logprobs_stay_in_step_while_a_stop_is_held_back(server):
    (whole,) = server.complete(**GREEDY)["choices"]
    text, tokens = whole["message"]["content"], [entry["token"] for entry in whole["logprobs"]["content"]]
    across = tokens[5][-1:] + tokens[6] + tokens[7][:1]
    for stop in ("zzzzzzzzzzzz", across + "zzz", across):
        chunks = server.stream(**GREEDY, stop=[stop])
        _, *open_choices, _ = (chunk["choices"][0] for chunk in chunks)
        assert all(spelled(choice) == choice["delta"]["content"] for choice in open_choices)
        (joined,), (plain,) = join_chunks(chunks), server.complete(**GREEDY, stop=[stop])["choices"]
        assert (joined.pop("delta"), joined["logprobs"]) == (plain["message"], plain["logprobs"])
        assert plain["message"]["content"] == text.partition(stop)[0]
    assert plain["finish_reason"] == "stop"
    assert across in spelled(plain)


def test_a_token_with_part_of_a_character_keeps_its_bytes(server):
    (choice,) = server.complete(**GREEDY | {"max_tokens": 3, "logit_bias": {"187": 100}})["choices"]
    assert [entry["bytes"] for entry in choice["logprobs"]["content"]] == [[240]] * 3
    assert choice["message"]["content"] == "\ufffd" * 3


def stream_with_failover(server, body, chunk_count):
    """The router's steps when a worker fails after `chunk_count` chunks."""
    transcript, chunks = Transcript(body, 1), []
    for end in (chunk_count, None):
        received = server.stream(**body, **transcript.continuation(), return_token_ids=True)[:end]
        chunks += filter(None, map(transcript.edit, received))
    return chunks


def test_continued_replies_are_the_same_plain_streamed_and_after_a_failover(small_model):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b'}}
    tools, messages = [{"function": {"name": "f"}}], []
    with serving(small_model, reasoning_parser="qwen3", num_threads=1) as server:
        for fields in (
            {"content": "<think>\nI must add"},
            {"reasoning": "I must add"},
            {"tool_calls": [call]},
        ):
            body = {"messages": [*MESSAGES, {"role": "assistant"} | fields], "tools": tools, "seed": 1}
            body |= {"continue_final_message": True, "max_tokens": 6}
            messages.append(server.complete(**body)["choices"][0]["message"])
            for chunks in (
                server.stream(**body),
                *(stream_with_failover(server, body, count) for count in (1, 2)),
            ):
                (choice,) = join_chunks(chunks)
                if parts := choice["delta"].get("tool_calls"):
                    arguments = "".join(part["function"]["arguments"] for part in parts)
                    assert {part.pop("index") for part in parts} == {0}
                    choice["delta"]["tool_calls"] = [
                        parts[0] | {"function": {"name": "f", "arguments": arguments}}
                    ]
                assert choice["delta"] == messages[-1]
    for message in messages[:2]:
        assert message["reasoning"] == message["reasoning_content"] != ""
        assert message["content"] is None
    (continued,) = messages[2]["tool_calls"]
    assert continued["id"] == "call_1"
    assert continued["function"]["arguments"][:-1].startswith('{"a": "b')
