"""The Python API."""

import asyncio
import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from model_files import random_model
from support import EOS, MESSAGES, MODEL, P5, eventually, ids, run, totals

from samebits import LLM, InvalidRequestError, KvCacheConfig, RequestError, SamplingParams, StartupError

ENDLESS = {"max_tokens": None, "ignore_eos": True}


def test_the_defaults_are_greedy_and_32_tokens(llm, capsys):
    result = llm.generate("The capital of France is")
    (output,) = result.outputs
    assert (result.prompt_token_ids, result.finished) == (P5, True)
    assert output.text.startswith(" Paris")
    assert (output.length, output.finish_reason, output.weight_versions) == (32, "length", ["0"] * 32)
    assert "1/1" in capsys.readouterr().err


def test_every_form_of_prompt(llm):
    text, params = "The capital of France is", SamplingParams(max_tokens=3, seed=0)
    forms = [text, P5, tuple(P5), np.array(P5), {"prompt": text}, {"prompt_token_ids": P5}]
    results = [llm.generate(form, params, use_tqdm=False) for form in forms]
    results += llm.generate(iter(forms), params, use_tqdm=False) + llm.generate(np.array([P5]), params, False)
    assert [result.outputs for result in results] == [results[0].outputs] * 13
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_several(llm):
    params = SamplingParams(max_tokens=200, seed=0)
    one, several = llm.chat(MESSAGES, params), llm.chat([MESSAGES] * 2, params)
    assert [result.outputs for result in several] == [one.outputs] * 2
    assert (one.outputs[0].token_ids[-1], one.outputs[0].finish_reason) == (EOS, "stop")
    assert "<|im_end|>" not in one.outputs[0].text


def test_async_streaming_and_awaiting(llm):
    async def main():
        stream = llm.generate_async(P5, streaming=True)
        pieces = [partial.outputs[0].text_diff async for partial in stream]
        return pieces, await asyncio.gather(llm.generate_async(P5), llm.generate_async(P5).aresult())

    pieces, results = asyncio.run(main())
    assert len(pieces) == 32
    assert [result.outputs[0].text for result in results] == ["".join(pieces)] * 2


def test_many_threads_share_one_engine(llm):
    def ask(seed):
        return run(llm, ids(10, seed), max_tokens=8, logprobs=0, seed=seed, temperature=1)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(16))) == list(map(ask, range(16)))


def test_an_abort_keeps_the_tokens_and_frees_the_blocks(llm):
    stream = llm.generate_async(P5, ENDLESS, streaming=True)
    next(iter(stream))
    with pytest.raises(TimeoutError):
        stream.result(timeout=0.01)
    stream.abort()
    (output,) = stream.result().outputs
    assert (output.finish_reason, stream.aborted()) == ("cancelled", True)
    assert output.token_ids == run(llm, P5, max_tokens=output.length, ignore_eos=True).token_ids
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_stops(llm):
    whole = run(llm, "1, 2, 3,", max_tokens=12)
    assert whole.text == " 4, 5, 6, 7,"
    stopped = run(llm, "1, 2, 3,", stop=["zzz", "5, 6"], logprobs=0)
    assert (stopped.text, stopped.stop_reason, stopped.token_ids) == (" 4, ", "5, 6", whole.token_ids[:8])
    assert len(stopped.logprobs) == 8
    assert run(llm, "1, 2, 3,", stop="5, 6", include_stop_str_in_output=True).text == " 4, 5, 6"
    assert run(llm, "1, 2, 3,", stop=",", min_tokens=4).text == " 4, 5"
    by_id = run(llm, "1, 2, 3,", stop_token_ids=[28])
    assert (by_id.text, by_id.stop_reason, by_id.finish_reason) == (" 4", 28, "stop")
    assert run(llm, "1, 2, 3,", end_id=28).token_ids == by_id.token_ids
    assert run(llm, P5, logit_bias={1: 100}, stop="<|im_start|>").token_ids == [1]
    assert run(llm, P5, logit_bias={EOS: 100}, min_tokens=3).token_ids[3:] == [EOS]
    assert (
        run(llm, P5, logit_bias={EOS: 100}, ignore_eos=True, skip_special_tokens=False).text
        == "<|im_end|>" * 32
    )


def test_simple_logprobs_and_their_sum(llm):
    simple = {"logprobs_simple_format": True, "prompt_logprobs_simple_format": True}
    output = run(llm, P5, max_tokens=2, logprobs=0, prompt_logprobs=0, **simple)
    assert output.cumulative_logprob == output.logprobs[0] + output.logprobs[1]
    assert [type(value) for value in output.prompt_logprobs] == [type(None), float, float, float, float]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("length", [64, 70])
def test_samples_compute_and_store_their_prompt_once(small_model, reuse, length):
    with LLM(small_model, kv_cache_config=KvCacheConfig(enable_block_reuse=reuse)) as llm:
        run(llm, ids(length), n=8, max_tokens=1, temperature=1)
        steps = llm.get_stats()
    assert steps[-1]["totals"]["computed_tokens"] == length + 7
    assert max(step["kvCacheStats"]["usedNumBlocks"] for step in steps) <= 2 + 8


def test_a_shared_prefix_is_computed_once_but_not_across_salts(small_model):
    prompts = [ids(320) + ids(5, seed) for seed in range(1, 5)]
    with LLM(small_model) as llm:
        results = llm.generate(prompts, {"max_tokens": 1}, cache_salt=["a", "a", "a", "b"])
        assert [result.cached_tokens for result in results] == [0, 320, 320, 0]
        assert totals(llm)["computed_tokens"] == 2 * 320 + 4 * 5


@pytest.mark.parametrize(
    ("prompts", "params", "field"),
    [
        ([P5, []], {}, "prompt"),
        ([1.5], {}, "prompt"),
        (b"bytes", {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([2**40], {}, "prompt"),
        ([P5, P5], [{}], "sampling_params"),
        (P5, {"temprature": 1}, "temprature"),
        (P5, {"end_id": 49152}, "end_id"),
        (P5, {"resume_token_ids": [[1], [2]]}, "resume_token_ids"),
        (P5, {"stop": "a", "detokenize": False}, "stop"),
        (P5, {"resume_token_ids": [[1, 1]], "max_tokens": 1}, "resume_token_ids"),
        (P5, {"min_tokens": 1, "stop_token_ids": list(range(49152))}, "stop_token_ids"),
        (ids(500), {"n": 1000, "prompt_logprobs": 100}, "prompt_logprobs"),
        (P5, {"max_tokens": True}, "max_tokens"),
        (P5, {"top_p_decay": 0.5}, "top_p_decay"),
    ],
)
def test_a_bad_request_names_its_field(llm, prompts, params, field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: ") as caught:
        llm.generate(prompts, params)
    assert caught.value.param == field


def test_parameters_are_checked_again_after_a_change(llm):
    params = SamplingParams()
    params.temperature = -1
    with pytest.raises(InvalidRequestError, match="temperature"):
        llm.generate(P5, params)


def test_the_context_limit(small_model, caplog):
    with LLM(small_model, kv_cache_config={"max_tokens": 64}) as llm:
        assert "max_seq_len is lowered from 8192 to 64" in caplog.text
        for _ in range(2):  # The second time, with its own prompt cached in a pool that it fills.
            output = run(llm, ids(61), max_tokens=100, ignore_eos=True, n=2)
            assert (output.length, output.finish_reason) == (3, "length")
        assert len(run(llm, ids(64), max_tokens=0, prompt_logprobs=0).prompt_logprobs) == 64
        assert run(llm, ids(99), truncate_prompt_tokens=61, ignore_eos=True).length == 3
        with pytest.raises(InvalidRequestError) as caught:
            run(llm, ids(64))
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(StartupError, match=r"max_seq_len.*holds 64 tokens"):
        LLM(small_model, max_seq_len=65, kv_cache_config={"max_tokens": 64})


def test_without_a_tokenizer(small_model):
    with LLM(small_model, skip_tokenizer_init=True) as llm:
        output = run(llm, P5, max_tokens=4)
        assert (output.length, output.text) == (4, "")
        with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
            run(llm, "text")


def test_values_that_are_not_finite_fail_the_request(tmp_path):
    broken = random_model(tmp_path)
    broken.model.layers[1].self_attn.v_proj.weight.data[3, 3] = float("inf")
    broken.save_pretrained(tmp_path)
    with LLM(tmp_path) as llm, pytest.raises(RequestError, match="finite logit"):
        run(llm, P5)


def test_nan_fails_one_request_and_does_not_poison_its_blocks(tmp_path):
    broken = random_model(tmp_path)
    broken.model.embed_tokens.weight.data[99] = float("nan")
    broken.save_pretrained(tmp_path)
    params = {"max_tokens": 20, "logprobs": 0, "seed": 0}
    with LLM(tmp_path, kv_cache_config={"max_tokens": 64, "enable_block_reuse": False}) as llm:
        before = run(llm, P5, **params)
        bad, good = llm.generate_async([*ids(9), 99, *ids(9)], params), llm.generate_async(P5, params)
        with pytest.raises(RequestError, match="finite logit"):
            bad.result()
        assert good.result().outputs == [before]
        assert [result.outputs for result in llm.generate([P5, P5], params)] == [[before]] * 2


def test_shutdown_fails_what_is_running_and_refuses_more(model):
    with LLM(model) as llm:
        running = llm.generate_async(P5, ENDLESS)
    for action in (running.result, lambda: llm.generate(P5)):
        with pytest.raises(RequestError, match="shut down"):
            action()


def test_an_engine_lives_as_long_as_its_results_and_no_longer(small_model):
    before = set(threading.enumerate())
    result = LLM(small_model).generate_async(P5, {"max_tokens": 200, "ignore_eos": True})
    gc.collect()
    assert result.result().outputs[0].length == 200
    del result
    eventually(lambda: set(threading.enumerate()) <= before)


def test_finished_results_are_plain_data_and_greedy_ones_are_equal(llm):
    result = llm.chat(MESSAGES, {"max_tokens": 3, "logprobs": 1})
    assert result.prompt.endswith("<|im_start|>assistant\n")
    again = llm.chat(MESSAGES, {"max_tokens": 3, "logprobs": 1})
    assert (
        pickle.loads(pickle.dumps(result)).outputs == copy.deepcopy(result).result().outputs == again.outputs
    )
    assert 0 < result.timings.started < result.timings.first_token < result.timings.finished


def test_a_result_that_nobody_holds_is_aborted(model):
    with LLM(model, max_batch_size=1) as llm:
        for _ in llm.generate_async(P5, ENDLESS, streaming=True):
            break
        del _
        run(llm, P5, max_tokens=1)
        assert totals(llm)["generated_tokens"] < 8000


def test_a_forked_process_gets_an_error_and_not_a_hang(llm):
    def child():
        with pytest.raises(RequestError, match="fork"):
            llm.generate_async(P5)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("length", [10**5, 10**7])
def test_a_huge_text_is_refused_without_being_tokenized_whole(llm, monkeypatch, length):
    lengths, encode = [0], llm.tokenizer.encode
    monkeypatch.setattr(
        llm.tokenizer, "encode", lambda text, *a: lengths.append(len(text)) or encode(text, *a)
    )
    with pytest.raises(InvalidRequestError) as caught:
        llm.generate("word " * length)
    assert caught.value.code == "context_length_exceeded"
    assert sum(lengths) < 100_000


def test_generating_starts_no_other_process(llm):
    """`llm` has fetched the model and built the kernels."""
    script = f"""
import psutil, samebits
with samebits.LLM("{MODEL}") as llm:
    llm.generate("a", {{"max_tokens": 1}})
    print(psutil.Process().children())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
