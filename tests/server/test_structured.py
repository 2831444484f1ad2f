"""Formats and tool calls over HTTP, on one server and through a router."""

import json
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from live_servers import join_chunks, routing, serving
from support import MESSAGES, P5, TINY_POOL, TRANSFERS, chain, eventually, ids


class Pick(pydantic.BaseModel, extra="forbid"):
    fruit: str = pydantic.Field(pattern="^(fig|plum)$")


PICK = [{"type": "function", "function": {"name": "pick", "parameters": Pick.model_json_schema()}}]
NUMBERS = {"type": "array", "items": {"enum": [10, 22, 333]}, "minItems": 30}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def assemble(chunks):
    """The message and finish reason of each choice, merged as the openai client does."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message, _ = choices.get(choice["index"], ({}, None))
        for name, value in choice["delta"].items():
            if name != "tool_calls":
                message[name] = message[name] + value if message.get(name) else value
        for call in choice["delta"].get("tool_calls", ()):
            calls, index = message.setdefault("tool_calls", []), call.pop("index")
            if index == len(calls):
                calls.append(call)
            else:
                assert (list(call), list(call["function"])) == (["function"], ["arguments"])
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
        choices[choice["index"]] = (message, choice["finish_reason"])
    return [choices[index] for index in sorted(choices)]


def messages(reply):
    return [(choice["message"], choice["finish_reason"]) for choice in reply["choices"]]


@pytest.fixture(scope="module")
def drafting(small_model):
    with serving(small_model, speculative_config={"max_draft_len": 4}, **TRANSFERS) as server:
        yield server


@pytest.mark.parametrize(
    "form",
    [
        as_format(Pick.model_json_schema()),
        {"response_format": {"type": "json_schema", "json_schema": Pick.model_json_schema()}},
        {"response_format": {"type": "json", "schema": Pick.model_json_schema()}},
        {"response_format": {"type": "regex", "regex": r'\{"fruit": "fig"\}'}},
        {"response_format": {"type": "ebnf", "ebnf": r'root ::= "{\"fruit\":" ("\"fig\"" | "\"plum\"") "}"'}},
        {"structured_outputs": {"json": json.dumps(Pick.model_json_schema())}},
        {"structured_outputs": {"choice": ['{"fruit": "fig"}']}, "response_format": {"type": "text"}},
    ],
)
def test_each_spelling_of_a_format_on_both_routes(drafting, form):
    Pick.model_validate_json(drafting.complete(prompt=P5, max_tokens=99, **form)["choices"][0]["text"])
    ((message, reason),) = messages(drafting.complete(messages=MESSAGES, **form))
    assert (bool(Pick.model_validate_json(message["content"])), reason) == (True, "stop")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (as_format({"properties": {"a": {"type": "string", "pattern": "(["}}}), "unclosed character class"),
        (as_format({"properties": {"a": {"$ref": "#/$defs/absent"}}}), "/$defs/absent"),
        (as_format({"properties": {"a": {"not": {"type": "null"}}}}), '"a": Unimplemented keys: ["not"]'),
        (as_format({"properties": {"tags": {"uniqueItems": True}}}), 'property "tags": uniqueItems'),
        (as_format("text"), "json_schema.schema: must be an object"),
        ({"response_format": {"type": "regex"}}, "regex: is needed"),
        ({"response_format": "json"}, "type: must be text"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "structural_tag: not supported"),
        ({"structured_outputs": {"regex": "("}}, "unclosed group"),
        ({"structured_outputs": {"regex": "a"}} | as_format({}), "beside response_format"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_what_cannot_be_compiled_gets_400_before_the_stream(drafting, body, cause):
    response = drafting.post({"messages": MESSAGES, "stream": True} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, next(iter(body)))
    assert error["message"].startswith(error["param"])
    assert cause in error["message"]


def test_schemas_that_would_crash_the_compiler_disturb_nobody(drafting):
    rules = "".join(f'r{index}: "x" r{index + 1}\n' for index in range(40_000))
    deep = [as_format(chain(12_000))]
    deep += [
        {"structured_outputs": {"grammar": f'start: r{first}\n{rules}r40000: "y"'}} for first in range(2)
    ]
    bystander = {"prompt": P5, "seed": 0, "max_tokens": 300, "logprobs": 1} | as_format(NUMBERS)
    with ThreadPoolExecutor() as pool:
        refusals = pool.map(drafting.post, [{"prompt": P5} | form for form in deep])
        beside = join_chunks(drafting.stream(**bystander))
    assert [response.status_code for response in refusals] == [400] * 3
    assert beside == drafting.complete(**bystander)["choices"]


def test_a_thought_streams_apart_from_the_content_and_resumes(small_model):
    with serving(small_model, "--reasoning_parser", "deepseek-r1") as server:
        body = {"messages": MESSAGES, "seed": 0, "max_tokens": 40, "structured_outputs": {"choice": ["fig"]}}
        ((thinking, reason),) = messages(server.complete(**body))
        assert (bool(thinking["reasoning_content"]), thinking["content"], reason) == (True, "", "length")
        assert assemble(server.stream(**body)) == [(thinking, reason)]
        thought = server.http.post("/tokenize", json={"prompt": "Hm.</think>"}).json()["tokens"]
        ((answer, reason),) = assemble(server.stream(**body, resume_token_ids=[thought]))
        assert (answer.get("reasoning_content"), answer["content"], reason) == (None, "fig", "stop")


def test_a_schema_survives_chunking_and_preemption(small_model, drafting):
    body = {"echo": True, "logprobs": 1, "max_tokens": 60, "seed": 5, "frequency_penalty": 0.7} | as_format(
        NUMBERS
    )
    prompts = [ids(100, seed) for seed in range(4)]
    with serving(small_model, kv_cache_config=TINY_POOL, max_num_tokens=32) as preempting:
        chunks = preempting.stream(prompt=prompts, **body)
        assert preempting.metric("preemptions_total") > 0
    assert join_chunks(chunks) == drafting.complete(prompt=prompts, **body)["choices"]


def test_a_call_cut_at_any_token_is_the_same_streamed_and_never_looks_whole(drafting):
    # The prompt holds a call, so drafts are accepted and chunks have several tokens.
    call = {"id": "1", "type": "function", "function": {"name": "pick", "arguments": '{"fruit": "fig"}'}}
    chat = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Again."}]
    body, reasons = {"messages": chat, "seed": 0, "tools": PICK, "tool_choice": "required"}, []
    before = drafting.metric("spec_accepted_tokens_total")
    body |= {"max_tokens": 60, "parallel_tool_calls": False}
    needed = drafting.complete(**body)["usage"]["completion_tokens"]
    for limit in range(1, needed + 2):
        body["max_tokens"] = limit
        reply = drafting.complete(**body)
        ((message, reason),) = messages(reply)
        assert assemble(drafting.stream(**body)) == [(message, reason)]
        assert message["content"] is None
        reasons.append(reason)
        if reason == "tool_calls":
            Pick.model_validate_json(message["tool_calls"][0]["function"]["arguments"])
    assert reasons == ["length"] * (needed - 1) + ["tool_calls"] * 2
    assert drafting.metric("spec_accepted_tokens_total") > before


def test_tokenize_counts_the_tools(drafting):
    body = {"messages": MESSAGES, "tools": PICK}
    expected = drafting.complete(**body, max_tokens=0, return_token_ids=True)["prompt_token_ids"]
    assert drafting.http.post("/tokenize", json=body).json()["tokens"] == expected


def test_a_call_and_a_schema_go_on_after_their_worker_is_killed(small_model, drafting):
    endless = NUMBERS | {"minItems": 3000}
    function = {"name": "count", "parameters": {"properties": {"numbers": endless}, "required": ["numbers"]}}
    common = {"messages": MESSAGES, "seed": 2, "n": 2, "max_tokens": 400}
    bodies = [
        common | {"tools": [{"function": function}], "tool_choice": "required"},
        common | as_format(endless),
    ]
    with (
        serving(small_model, **TRANSFERS, num_threads=1) as first,
        serving(small_model, **TRANSFERS, num_threads=1) as second,
        routing([drafting], [first, second]) as router,
        ThreadPoolExecutor() as pool,
    ):
        short = bodies[0] | {"max_tokens": 60}
        assert messages(router.complete(**short)) == messages(drafting.complete(**short))
        assert first.metric("kv_transferred_tokens_total") + second.metric("kv_transferred_tokens_total") > 0
        before = first.metric("generation_tokens_total")
        streams = [
            pool.submit(router.stream, **body) for body in (bodies[0], bodies[0], bodies[1], bodies[1])
        ]
        eventually(lambda: first.metric("generation_tokens_total") > before + 100)
        first.process.kill()
        received = [assemble(stream.result()) for stream in streams]
        assert router.metric("failovers_total") > 0
    expected = [messages(drafting.complete(**body)) for body in bodies]
    assert received == [expected[0], expected[0], expected[1], expected[1]]
    assert len(expected[0][0][0]["tool_calls"][0]["function"]["arguments"]) > 250


def test_bans_that_need_a_logits_processor_work_over_http(drafting):
    body = {"prompt": "a", "logit_bias": {260: 100, 282: 50}, "max_tokens": 4}
    assert drafting.complete(**body, bad=[" the the"])["choices"][0]["text"] == " the of the of"
    assert drafting.complete(**body, no_repeat_ngram_size=2)["choices"][0]["text"] == " the the of the"


Z = 106  # The token "z".
DEAD_ENDS = {
    "would stop it": {"structured_outputs": {"regex": "z"}, "stop_token_ids": [Z]},
    "bans or logits processors": {"structured_outputs": {"regex": "z"}, "bad_token_ids": [Z]},
    "leave no token": {"bad_token_ids": list({*range(49_152)} - {Z}), "no_repeat_ngram_size": 1},
}


@pytest.mark.parametrize("cause", DEAD_ENDS)
def test_a_request_that_leaves_itself_no_token_is_the_callers_fault(drafting, cause):
    response = drafting.post({"prompt": "a"} | DEAD_ENDS[cause])
    assert (response.status_code, response.json()["error"]["code"]) == (400, "grammar_dead_end")
    assert cause in response.json()["error"]["message"]
