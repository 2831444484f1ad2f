"""The calls of three RL trainers, replayed from their source. The trainers themselves need GPUs.

prime-rl: utils/client.py, and renderers/client.py. TRL: generation/vllm_client.py. verl: trtllm_rollout/.
"""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from live_servers import ADMIN, ADMIN_KEY, chunks_in, serving
from safetensors.torch import load_file
from support import EOS, MESSAGES, P5, chosen, eventually, ids, run

from samebits import (
    LLM,
    AsyncLLM,
    CapacitySchedulerPolicy,
    CudaGraphConfig,
    ExecutorMemoryType,
    InvalidRequestError,
    KvCacheConfig,
    SamplingParams,
    SchedulerConfig,
    SleepConfig,
    StartupError,
)
from samebits.server.tokens import TokensRequest

pytestmark = pytest.mark.usefixtures("single_threaded")

GENERATE = "/inference/v1/generate"
PROMPT = ids(70)
PROCESSED = {"logprobs_mode": "processed_logprobs"}  # Both HTTP trainers start their server so.


@pytest.fixture(scope="module")
def old(small_model):
    with LLM(small_model, **PROCESSED) as llm:
        yield llm


@pytest.fixture(scope="module")
def new(trained):
    with LLM(trained, **PROCESSED) as llm:
        yield llm


@pytest.fixture(scope="module")
def worker(small_model):
    with serving(small_model, *ADMIN, **PROCESSED) as server:
        yield server


@pytest.fixture(scope="module")
def router(small_model):
    with serving(
        small_model, *ADMIN, "--prefill_workers", "1", "--decode_workers", "2", **PROCESSED
    ) as server:
        yield server


@pytest.fixture(params=["worker", "router"])
def server(request, small_model):
    server = request.getfixturevalue(request.param)
    server.control("/resume")
    server.control("/update_weights", weight_dir=str(small_model), weight_version=0)
    return server


def generate(server, **body):
    """prime-rl posts through OpenAI's client, to a URL outside its base."""
    return server.openai.post(
        server.url + GENERATE, cast_to=httpx.Response, body={"model": "m"} | body
    ).json()


def listed_logprobs(choice):
    entries = choice["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{id}" for id in choice["token_ids"]]
    return [entry["logprob"] for entry in entries]


def as_pairs(outputs):
    return [(output.token_ids, chosen(output.logprobs)) for output in outputs]


# prime-rl

PRIME_PARAMS = {"temperature": 0.8, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 24}
PRIME_PARAMS |= {"stop_token_ids": [EOS], "logprobs": 1, "skip_special_tokens": False}


def prime_rollout(server, version, **params):
    params = PRIME_PARAMS | {"return_token_ids": True} | params
    return generate(server, token_ids=PROMPT, sampling_params=params, cache_salt=version, priority=0)


def test_prime_rl_finds_the_model_and_samples_tokens(server, old):
    assert server.http.get("/health").status_code == 200
    (card,) = server.openai.get("/models", cast_to=httpx.Response).json()["data"]
    assert (card["id"], card["max_model_len"]) == ("m", 8192)
    reply = prime_rollout(server, "0", routed_experts_prompt_start=69)
    (choice,) = reply["choices"]
    expected = run(old, PROMPT, **PRIME_PARAMS, seed=choice["seed"])
    assert [(choice["token_ids"], listed_logprobs(choice))] == as_pairs([expected])
    assert (choice["finish_reason"], choice["weight_versions"]) == ("length", ["0"] * 24)
    assert (reply["prompt_token_ids"], reply["usage"]["completion_tokens"]) == (PROMPT, 24)
    assert reply["request_id"]
    stop = choice["token_ids"][5]
    (stopped,) = prime_rollout(server, "0", seed=choice["seed"], stop_token_ids=[stop])["choices"]
    assert (stopped["token_ids"], stopped["finish_reason"]) == (choice["token_ids"][:6], "stop")


def test_prime_rl_chats(server, old):
    extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": "0"}
    reply = server.openai.chat.completions.create(
        model="m",
        messages=MESSAGES,
        temperature=0.8,
        max_completion_tokens=8,
        logprobs=True,
        extra_body=extra,
    )
    (choice,) = reply.choices
    expected = run(old, reply.prompt_token_ids, temperature=0.8, max_tokens=8, logprobs=0, seed=choice.seed)
    assert [(choice.token_ids, [entry.logprob for entry in choice.logprobs.content])] == as_pairs([expected])


def test_prime_rl_scores_with_a_teacher(server, old):
    params = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    first, *rest = generate(server, token_ids=PROMPT, sampling_params=params)["prompt_logprobs"]
    assert first is None
    found = [next(iter(entry.values()))["logprob"] for entry in rest]
    assert found == chosen(run(old, PROMPT, **params).prompt_logprobs)


def test_prime_rl_updates_under_a_rollout(server, old, new, trained, tmp_path):
    step = shutil.copytree(trained, tmp_path / "step_1")
    for marker in ("STABLE", "NCCL_READY"):
        (step / marker).touch()
    params = {"max_tokens": 3000, "stop_token_ids": [], "ignore_eos": True, "seed": 3}
    before = num_generated(server)
    with ThreadPoolExecutor(1) as pool:
        rollout = pool.submit(prime_rollout, server, "0", **params)
        eventually(lambda: num_generated(server) > before)
        server.control("/pause?mode=keep&clear_cache=false")
        server.control("/update_weights", weight_dir=step.as_posix())
        server.control("/resume")
        (choice,) = rollout.result()["choices"]
    tokens, logprobs, cut = choice["token_ids"], listed_logprobs(choice), choice["weight_versions"].index("1")
    assert choice["weight_versions"] == ["0"] * cut + ["1"] * (3000 - cut)
    early = run(old, PROMPT, **PRIME_PARAMS | params | {"max_tokens": cut})
    late = run(new, PROMPT, **PRIME_PARAMS | params, resume_token_ids=[tokens[:cut]])
    assert as_pairs([early, late]) == [(tokens[:cut], logprobs[:cut]), (tokens[cut:], logprobs[cut:])]


def num_generated(server):
    if "workers_healthy" in server.metrics():
        return server.workers_total("generation_tokens_total", "generation_servers")
    return server.metric("generation_tokens_total")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"token_ids": None}, "token_ids"),
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"token_ids": "text"}, "token_ids"),
        ({"token_ids": [P5, P5]}, "token_ids"),
        ({"token_ids": ids(9000)}, "token_ids"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"priority": 0.5}, "priority"),
        ({"sampling_params": 3}, "sampling_params"),
        ({"sampling_params": {"sampling_params": {}}}, "sampling_params"),
        ({"sampling_params": {"temperature": -1}}, "temperature"),
        ({"sampling_params": {"allowed_token_ids": [1]}}, "allowed_token_ids"),
        ({"sampling_params": {"seed": 1}, "seed": 2}, "seed"),
    ],
)
def test_a_bad_token_request_names_its_field(worker, router, body, param):
    for server in (worker, router):
        response = server.http.post(GENERATE, json={"token_ids": P5} | body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_lower_priority_goes_first_on_the_token_route():
    ranks = [TokensRequest.parse({"token_ids": P5, "priority": rank}).priority for rank in (900, 1, 0, -1)]
    assert ranks == sorted(set(ranks))
    assert ranks[2] == TokensRequest.parse({"token_ids": P5}).priority


def test_the_token_route_needs_no_tokenizer_and_fills_the_context(small_model, old):
    with serving(small_model, skip_tokenizer_init=True, max_seq_len=100, **PROCESSED) as server:
        (choice,) = prime_rollout(server, "0", max_tokens=None, seed=1)["choices"]
    expected = run(old, PROMPT, **PRIME_PARAMS | {"max_tokens": 30, "seed": 1})
    assert [(choice["token_ids"], listed_logprobs(choice))] == as_pairs([expected])


@pytest.mark.parametrize("server", ["router"], indirect=True)
def test_the_token_route_hands_its_prefill_over_and_fails_over(server, old):
    assert server.tokens_moved(lambda: prime_rollout(server, "unseen")) == 69
    params = {"n": 2, "max_tokens": 2000, "ignore_eos": True, "logprobs": 0, "temperature": 1}
    body = {"token_ids": PROMPT, "sampling_params": params, "stream": True}
    with server.http.stream("POST", GENERATE, json=body) as response:
        events = chunks_in(response.iter_lines())
        chunks = [next(events)]
        server.control("/pause")
        for process in psutil.Process(server.process.pid).children():
            process.kill()
        eventually(lambda: server.metric("workers_healthy") < 3)
        eventually(lambda: server.metric("workers_healthy") == 3, 90)
        server.control("/resume")
        chunks += events
    assert server.metric("failovers_total") > 0
    assert len({chunk["request_id"] for chunk in chunks}) == 1
    assert [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk] == [PROMPT]
    found = [([], []), ([], [])]
    for (choice,) in (chunk["choices"] for chunk in chunks):
        found[choice["index"]][0].extend(choice["token_ids"])
        found[choice["index"]][1].extend(listed_logprobs(choice))
    assert found == as_pairs(old.generate(PROMPT, params | {"seed": choice["seed"]}, use_tqdm=False).outputs)


# TRL

TRL_PARAMS = {"n": 3, "repetition_penalty": 1.0, "temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0.0}
TRL_PARAMS |= {"max_tokens": 16, "logprobs": 0}
BY_ID = {"model": "m", "return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.mark.parametrize("prompts", [[P5, PROMPT], ["Hello, AI!", "Tell me a joke"]])
def test_trl_generates_groups(server, old, prompts):
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "m"
    choices = server.complete(prompt=prompts, **BY_ID, **TRL_PARAMS)["choices"]
    for prompt, group in zip(prompts, (choices[:3], choices[3:]), strict=True):
        expected = old.generate(prompt, TRL_PARAMS | {"seed": group[0]["seed"]}, use_tqdm=False)
        assert group[0]["prompt_token_ids"] == expected.prompt_token_ids
        for choice, (tokens, logprobs) in zip(group, as_pairs(expected.outputs), strict=True):
            names, found = [f"token_id:{id}" for id in tokens], choice["logprobs"]
            assert (choice["token_ids"], found["tokens"], found["token_logprobs"]) == (
                tokens,
                names,
                logprobs,
            )
            # TRL takes the most likely entry for the sampled token, so there must be no other.
            assert found["top_logprobs"] == [dict([pair]) for pair in zip(names, logprobs, strict=True)]


def test_trl_generates_to_a_regex_without_logprobs(server):
    params = TRL_PARAMS | {"logprobs": None, "structured_outputs": {"regex": r"\d{3}"}}
    choices = server.complete(prompt=[P5], **BY_ID, **params)["choices"]
    assert [(choice["text"].isdigit(), choice["logprobs"]) for choice in choices] == [(True, None)] * 3


def test_trl_chats(server, old):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    params = TRL_PARAMS | {"logprobs": True, "top_logprobs": 0, "tools": tools, "tool_choice": "none"}
    reply = server.complete(messages=MESSAGES, **BY_ID, **params)
    seed = reply["choices"][0]["seed"]
    expected = old.generate(reply["prompt_token_ids"], TRL_PARAMS | {"seed": seed}, use_tqdm=False)
    found = [(choice["token_ids"], listed_logprobs(choice)) for choice in reply["choices"]]
    assert found == as_pairs(expected.outputs)
    assert reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []


def test_trl_sends_a_prompt_without_images_to_the_token_route(server, old):
    params = TRL_PARAMS | {"seed": 5}
    reply = generate(
        server, request_id="trl-1", token_ids=P5, features=None, sampling_params=params | {"output_kind": 2}
    )
    found = [(choice["token_ids"], listed_logprobs(choice)) for choice in reply["choices"]]
    assert (reply["request_id"], found) == (
        "trl-1",
        as_pairs(old.generate(P5, params, use_tqdm=False).outputs),
    )


def test_trl_distills(server, old):
    params = {"max_tokens": 1, "temperature": 2.0, "prompt_logprobs": 100}
    choices = server.complete(model="m", prompt=[P5, PROMPT], **params)["choices"]
    for choice, sequence in zip(choices, [P5, PROMPT], strict=True):
        found = [
            {int(id): (item["logprob"], item["rank"]) for id, item in position.items()}
            for position in choice["prompt_logprobs"][1:]
        ]
        expected = run(old, sequence, **params).prompt_logprobs[1:]
        assert found == [{id: (it.logprob, it.rank) for id, it in entry.items()} for entry in expected]
        assert all(len(entry) >= 100 and id in entry for id, entry in zip(sequence[1:], found, strict=True))


def test_trl_resets_the_cache_once_its_session_has_the_key(worker):
    def num_cached():
        return worker.complete(prompt=PROMPT, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    num_cached()
    assert worker.http.post("/reset_prefix_cache").status_code == 401
    assert num_cached() > 0
    assert worker.http.post(
        "/reset_prefix_cache", headers={"Authorization": f"Bearer {ADMIN_KEY}"}
    ).is_success
    assert num_cached() == 0


def test_other_ways_to_send_weights_are_refused_with_the_reason(server):
    refusals = [server.http.get("/get_world_size").json()]
    for path in ("/init_broadcaster", "/init_weight_transfer_engine", "/start_weight_update"):
        refusals.append(server.control(path, 400))
    refusals.append(server.control("/update_weights", 400, update_info={"names": [], "packed": True}))
    refusals.append(server.control("/update_weights", 400, weights={"GPU-0": "gASV"}))
    assert all("NCCL are not supported" in refusal["error"]["message"] for refusal in refusals)
    assert "/init_broadcaster: CUDA IPC and NCCL" in server.log
    assert "LoRA" in server.control("/load_lora_adapter", 400, lora_name="a")["error"]["message"]


# verl

WEIGHT_TAGS = ["sampler", "drafter", "guided_decoder", "spec_resource_manager", "model_extra"]
WEIGHT_TAGS += ["executor_extra", "model", "draft_model"]
VERL_PARAMS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "logprobs": 1}
VERL_PARAMS |= {"detokenize": False, "end_id": -1, "pad_id": EOS, "include_stop_str_in_output": True}
VERL_PARAMS |= {"max_tokens": 16, "stop_token_ids": [EOS]}


def verl_keywords(model, **changes):
    modes = {ExecutorMemoryType.MODEL_WEIGHTS_MAIN: "NONE", ExecutorMemoryType.KV_CACHE: "NONE"}
    return {
        "model": str(model),
        "backend": "pytorch",
        "dtype": "bfloat16",
        "enable_chunked_prefill": True,
        "skip_tokenizer_init": True,
        "orchestrator_type": "ray",
        "kv_cache_config": KvCacheConfig(enable_block_reuse=True, free_gpu_memory_fraction=0.5),
        "max_seq_len": 8192,
        "max_batch_size": 1024,
        "max_num_tokens": 8192,
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "moe_expert_parallel_size": 1,
        "moe_tensor_parallel_size": None,
        "load_format": "auto",
        "trust_remote_code": False,
        "placement_groups": [object()],
        "placement_bundle_indices": [[0]],
        "per_worker_gpu_share": 0.5,
        "sleep_config": SleepConfig(restore_modes=modes),
        "enable_sleep": True,  # Its older name.
        "allreduce_strategy": "NCCL",
        "sampler_type": "TRTLLMSampler",
        "ray_worker_extension_cls": "tensorrt_llm.llmapi.rlhf_utils.WorkerExtension",
        "cuda_graph_config": CudaGraphConfig(enable_padding=True, batch_sizes=None, max_batch_size=1024),
        "scheduler_config": SchedulerConfig(
            capacity_scheduler_policy=CapacitySchedulerPolicy.MAX_UTILIZATION
        ),
    } | changes


def verl_rollout(llm, **params):
    return llm.generate_async(inputs=PROMPT, sampling_params=SamplingParams(**VERL_PARAMS | params))


def check_rollout(output, reference, **params):
    params = VERL_PARAMS | {"seed": output.seed, "logprobs_mode": "raw"} | params
    assert as_pairs([output]) == as_pairs([run(reference, PROMPT, **params)])


def with_verl(scenario, model, **changes):
    async def main():
        async with await AsyncLLM(**verl_keywords(model, **changes)) as llm:
            await scenario(llm)

    asyncio.run(main())


async def until_it_has_tokens(llm):
    while not any(step["totals"]["generated_tokens"] for step in llm.get_stats()):
        await asyncio.sleep(0.001)


def test_verl_sleeps_wakes_and_samples(small_model, trained, old, new):
    async def scenario(llm):
        for folder, reference in [(small_model, old), (trained, new)]:
            await llm.release(tags=[*WEIGHT_TAGS, "kv_cache"])
            await llm.resume(tags=WEIGHT_TAGS)
            await llm.update_weights(iter(load_file(f"{folder}/model.safetensors").items()))
            await llm.resume(tags=["kv_cache"])
            await llm.collective_rpc("reset_prefix_cache")
            for result in await asyncio.gather(*(verl_rollout(llm) for _ in range(3))):
                check_rollout(result.outputs[0], reference)
        await llm.release(tags=[*WEIGHT_TAGS, "kv_cache"])  # A reward model wakes with no update.
        await llm.resume(tags=[*WEIGHT_TAGS, "kv_cache"])
        check_rollout((await verl_rollout(llm)).outputs[0], new)

    with_verl(scenario, small_model, load_format="dummy")


def test_verl_ends_only_at_its_own_stop_ids(small_model):
    async def scenario(llm):
        for stops, tokens, reason in [([EOS], [EOS], "stop"), ([7], [EOS] * 16, "length")]:
            (output,) = (await verl_rollout(llm, logit_bias={EOS: 100}, stop_token_ids=stops)).outputs
            assert (output.token_ids, output.finish_reason, output.text) == (tokens, reason, "")

    with_verl(scenario, small_model)


@pytest.mark.parametrize(("mode", "reason"), [((), "length"), (("abort",), "cancelled")])
def test_verl_interrupts_a_rollout(small_model, old, mode, reason):
    async def scenario(llm):
        rollout = asyncio.ensure_future(verl_rollout(llm, max_tokens=3000, stop_token_ids=[]))
        await until_it_has_tokens(llm)
        await llm.pause_generation(*mode)
        await llm.collective_rpc("wait_for_engine_idle")
        await llm.collective_rpc("reset_prefix_cache")
        await llm.release(tags=["kv_cache"])
        await llm.resume(tags=["kv_cache"])
        await llm.resume_generation()
        (output,) = (await rollout).outputs
        assert (output.finish_reason, output.length > 0) == (reason, True)
        check_rollout(output, old, max_tokens=output.length, stop_token_ids=[])

    with_verl(scenario, small_model)


def test_waiting_for_an_idle_engine_lets_rollouts_finish(small_model):
    async def scenario(llm):
        rollout = verl_rollout(llm, max_tokens=500, stop_token_ids=[])
        await llm.collective_rpc("wait_for_engine_idle")
        assert rollout.timings.finished
        assert (await verl_rollout(llm)).outputs[0].token_ids

    with_verl(scenario, small_model)


def test_what_verl_cannot_have_is_refused_by_name(small_model):
    async def scenario(llm):
        with pytest.raises(InvalidRequestError, match="report_device_id"):
            await llm.collective_rpc("report_device_id", unique_reply_rank=0)
        with pytest.raises(InvalidRequestError, match="CUDA IPC"):
            await llm.update_weights({"GPU-0": "gASV"})

    with_verl(scenario, small_model)
    for key, named in [("tensor_parallel_size",) * 2, ("pipeline_parallel_size", "placement_groups")]:
        with pytest.raises(StartupError, match=named):
            AsyncLLM(**verl_keywords(small_model, **{key: 2}))
