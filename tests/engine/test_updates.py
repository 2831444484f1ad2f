"""Weight updates and the other controls, from Python."""

import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import families
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from model_files import copy_model, edit_json, random_model, truncate_tokenizer
from support import P5, TRANSFERS, chosen, eventually, run, totals

from samebits import LLM, ConflictError, EngineStoppedError, InvalidRequestError
from samebits.backends.cpu import runner
from samebits.backends.cpu.weights import PackedWeights

VOCAB_SIZE = 5000  # Includes the ids of P5.
DEEP = {"num_hidden_layers": 4, "vocab_size": VOCAB_SIZE}
SHORT = {"max_tokens": 8, "logprobs": 1, "seed": 0}
ENDLESS = {"max_tokens": 400, "ignore_eos": True, "logprobs": 0, "temperature": 1, "seed": 1}
TIGHT = {"max_tokens": 1024, "tokens_per_block": 16, "host_cache_size": 2**24}


def sample_ids(count, seed=0):
    return random.Random(seed).choices(range(100, VOCAB_SIZE), k=count)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("weights") for _ in range(2)]
    for seed, folder in enumerate(folders):
        random_model(folder, seed=seed, **DEEP)
        truncate_tokenizer(folder, VOCAB_SIZE)
    return folders


@pytest.fixture(scope="module")
def tensors(folders):
    return safetensors.torch.load_file(folders[1] / "model.safetensors")


@pytest.fixture(scope="module")
def fresh(folders):
    with LLM(folders[0], speculative_config=None) as old, LLM(folders[1], speculative_config=None) as new:
        yield old, new


@pytest.fixture
def llm(folders):
    with LLM(folders[0]) as engine:
        yield engine


class Brake:
    """A request that keeps the loop slow, so that a control lands while the others are still running."""

    def __init__(self, llm):
        self.is_on = True
        params = {"max_tokens": 100, "ignore_eos": True, "logits_processor": self.slow}
        self.result = llm.generate_async([1], params, priority=1)

    def slow(self, *_):
        time.sleep(0.02 * self.is_on)


def generated(llm, count):
    done = 0

    def has_enough():
        nonlocal done
        done = max([done, *(step["totals"]["generated_tokens"] for step in llm.get_stats())])
        return done >= count

    eventually(has_enough)


def check_spans(output, prompt, params, fresh):
    """Old tokens are the old model's, and new ones the new model's when it is handed the old ones."""
    cut, n = output.weight_versions.count("0"), params.get("n", 1)
    assert output.weight_versions == ["0"] * cut + ["1"] * (output.length - cut)
    old = fresh[0].generate(prompt, params, False).outputs[output.index]
    assert output.logprobs[:cut] == old.logprobs[:cut]
    if cut < output.length:
        resumed = params | {"resume_token_ids": [output.token_ids[:cut]] * n}
        new = fresh[1].generate(prompt, resumed, False).outputs[output.index]
        assert (output.logprobs[cut:], output.finish_reason) == (new.logprobs, new.finish_reason)
        assert output.text.endswith(new.text)
    return cut


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_tokens_after_an_update_are_a_fresh_engines(folders, fresh, stages):
    base = ENDLESS | {"max_tokens": 150}
    requests = [
        (sample_ids(40, 1), base | {"n": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2}),
        ([5, 6, 7] * 9, base | {"temperature": 0, "logprobs": 3}),
        (sample_ids(20, 2), base | {"stop": ["ing", "tion"], "min_tokens": 60, "top_p": 0.9}),
        (sample_ids(300, 3), base | {"presence_penalty": 1}),
        (sample_ids(600, 4), base),
    ]
    with LLM(folders[0], pipeline_parallel_size=stages, kv_cache_config=TIGHT, max_num_tokens=64) as llm:
        brake = Brake(llm)
        results = [llm.generate_async(*request) for request in requests]
        generated(llm, 60)
        llm.pause_generation()
        assert llm.update_weights(folders[1]) == "1" == llm.weight_version
        brake.is_on = False
        llm.resume_generation()
        outputs = [
            (output, *request)
            for result, request in zip(results, requests, strict=True)
            for output in result.result().outputs
        ]
        cuts = [check_spans(*each, fresh) for each in outputs]
        assert llm.fingerprint == fresh[1].fingerprint
    assert min(cuts[:4]) > 0
    assert cuts[-1] == 0, "it was waiting for memory"
    assert all(output.weight_versions[-1] == "1" for output, *_ in outputs)


@pytest.mark.parametrize("stages", [1, 3])
def test_recomputing_changes_no_bit(folders, fresh, stages):
    requests = [
        (
            sample_ids(40, 1),
            ENDLESS | {"max_tokens": 60, "n": 2, "frequency_penalty": 0.5, "prompt_logprobs": 1},
        ),
        (sample_ids(30, 2), SHORT | {"max_tokens": 60, "use_beam_search": True, "n": 3, "ignore_eos": True}),
    ]
    with LLM(folders[0], pipeline_parallel_size=stages, max_num_tokens=32) as llm:
        Brake(llm)
        results = [llm.generate_async(*request) for request in requests]
        for count in (20, 60, 100):
            generated(llm, count)
            llm.recompute_active_requests()
            llm.reset_prefix_cache()
        assert [result.result().outputs for result in results] == [
            fresh[0].generate(*r, False).outputs for r in requests
        ]
        assert totals(llm)["recomputed_tokens"] > 3 * 70


def test_beams_keep_their_tokens_and_scores_through_an_update(llm, folders, fresh):
    Brake(llm)
    result = llm.generate_async(
        P5, SHORT | {"max_tokens": 60, "use_beam_search": True, "n": 3, "ignore_eos": True}
    )
    generated(llm, 20)
    llm.update_weights(folders[1])
    for beam in result.result().outputs:
        assert 0 < (cut := beam.weight_versions.count("0")) < 60
        old, new = (
            chosen(run(e, P5 + beam.token_ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs)[4:]
            for e in fresh
        )
        assert chosen(beam.logprobs) == old[:cut] + new[cut:]


@pytest.mark.parametrize("mode", ["recompute", "drain", "abort"])
def test_each_mode_loses_and_repeats_nothing(llm, folders, fresh, mode):
    brake, requests = Brake(llm), [ENDLESS | {"seed": seed, "max_tokens": 120} for seed in range(16)]
    streams = [llm.generate_async(P5, params, streaming=True) for params in requests]
    generated(llm, 100)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, folders[1], "1", mode)
        eventually(lambda: update.done() or llm._engine.is_holding)
        late = llm.generate_async(P5, SHORT)
        brake.is_on = False
        update.result()
    assert late.result().outputs[0].logprobs == run(fresh[1], P5, **SHORT).logprobs
    for stream, params in zip(streams, requests, strict=True):
        streamed = [token for partial in stream for token in partial.outputs[0].token_ids_diff]
        cut = check_spans(output := stream.outputs[0], P5, params, fresh)
        assert streamed == output.token_ids
        assert output.finish_reason == ("cancelled" if mode == "abort" else "length")
        assert (cut > 0, cut == output.length, output.length == 120) == (
            True,
            mode != "recompute",
            mode != "abort",
        )


def reusing_a_buffer(tensors):
    buffer = np.empty(max(tensor.numel() for tensor in tensors.values()), np.float32)
    for name, tensor in tensors.items():
        buffer[: tensor.numel()] = tensor.flatten()
        yield name, buffer[: tensor.numel()].reshape(tensor.shape)


@pytest.mark.parametrize(
    "form",
    [
        reusing_a_buffer,
        lambda tensors: {name: torch.nn.Parameter(tensor.bfloat16()) for name, tensor in tensors.items()},
        lambda tensors: [(name, np.asfortranarray(tensor.double())) for name, tensor in tensors.items()],
    ],
)
def test_tensors_in_any_form_give_the_folders_fingerprint(llm, tensors, fresh, form):
    assert llm.update_weights(form(tensors), "step 7") == "step 7"
    output = run(llm, P5, **SHORT)
    assert (llm.fingerprint, output.weight_versions) == (fresh[1].fingerprint, ["step 7"] * 8)
    assert output.logprobs == run(fresh[1], P5, **SHORT).logprobs


def test_partial_updates_add_up_to_the_whole(llm, tensors, fresh):
    names = sorted(tensors)
    assert [
        llm.update_weights({name: tensors[name] for name in names[at::3]}, partial=True) for at in range(3)
    ] == ["1", "2", "3"]
    assert (llm.fingerprint, run(llm, P5, **SHORT).logprobs) == (
        fresh[1].fingerprint,
        run(fresh[1], P5, **SHORT).logprobs,
    )


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "gemma3-vision", "gpt2", "qwen2"])
def test_a_state_dict_of_any_family_updates_random_weights(case, tmp_path):
    model, prompt = families.build(case, tmp_path), families.tokens(30)
    with families.load(tmp_path) as loaded, families.load(tmp_path, load_format="dummy") as llm:
        llm.update_weights(model.state_dict())
        assert (llm.fingerprint, run(llm, prompt, **SHORT).logprobs) == (
            loaded.fingerprint,
            run(loaded, prompt, **SHORT).logprobs,
        )


def test_a_tied_head_follows_the_embedding(tmp_path):
    name, oracle = "model.embed_tokens.weight", families.build("qwen2", tmp_path)
    with families.load(tmp_path, dtype="float32") as llm:
        table = oracle.model.embed_tokens.weight.data.copy_(oracle.model.embed_tokens.weight.data.flip(0))
        with pytest.raises(InvalidRequestError, match=r"lm_head\.weight differs"):
            llm.update_weights({name: table, "lm_head.weight": table + 1}, partial=True)
        for given in ({name: table}, {"lm_head.weight": table, name: table}):
            llm.update_weights(given, partial=True)
            assert families.errors(llm, oracle, families.tokens(20)).max() < 1e-3


def test_only_a_partial_update_expands_the_old_weights(llm, tensors, monkeypatch):
    copies = []
    monkeypatch.setattr(PackedWeights, "copy_from", lambda *_: copies.append(1))
    for partial, count in ((False, 0), (True, 1), (False, 1)):
        llm.update_weights(tensors, partial=partial)
        assert len(copies) == count


def cut_short(tensors):
    yield from list(tensors.items())[:-1]
    raise ConnectionError("the upload was cut")


LAST = "model.norm.weight"
FAULTS = {
    "no tensor model.nrom.weight; the nearest is model.norm": lambda t: (
        t | {"model.nrom.weight": t.pop(LAST)}
    ),
    "model.norm.weight has the shape": lambda t: t | {LAST: t[LAST][1:]},
    "lacks the tensor model.norm.weight": lambda t: t.pop(LAST) is not None and t,
    "model.norm.weight holds NaN": lambda t: t | {LAST: t[LAST] * np.nan},
    "model.norm.weight holds NaN or infinity, as bfloat16": lambda t: t | {LAST: t[LAST] * 0 + 3.4e38},
    "model.norm.weight holds int64": lambda t: t | {LAST: t[LAST].long()},
    "model.norm.weight is a list": lambda t: t | {LAST: [1.0]},
    "model.norm.weight cannot be read": lambda t: t | {LAST: t[LAST].to("meta")},
    "the upload was cut": cut_short,
    "no tensor of this model": lambda t: {},
    "a name and a tensor": lambda t: t.values(),
}


@pytest.mark.parametrize("stages", [1, 2])
def test_a_bad_update_names_its_fault_and_changes_nothing(folders, tensors, fresh, stages, tmp_path):
    other = copy_model(folders[1], tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.1)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    updates = {words: spoil(dict(tensors)) for words, spoil in FAULTS.items()}
    with LLM(folders[0], pipeline_parallel_size=stages) as llm:
        for words, update in (updates | {"another model": other, "no model.safetensors": tmp_path}).items():
            with pytest.raises(InvalidRequestError, match=words):
                llm.update_weights(update)
        # Nothing that they staged comes along with the next one.
        llm.update_weights(
            {LAST: safetensors.torch.load_file(folders[0] / "model.safetensors")[LAST]}, "0", partial=True
        )
        assert (llm.fingerprint, run(llm, P5, **SHORT)) == (fresh[0].fingerprint, run(fresh[0], P5, **SHORT))


@pytest.mark.parametrize("stages", [1, 2])
def test_requests_wait_for_weights_that_were_discarded(folders, tensors, fresh, stages):
    with LLM(folders[1], pipeline_parallel_size=stages) as llm:
        for _ in range(3):
            llm.release(discard_weights=True)
            with pytest.raises(ConflictError, match="resume it first"):
                llm.update_weights(tensors)
            llm.resume()
            held = llm.generate_async(P5, SHORT)
            with pytest.raises(ConflictError, match="whole"):
                llm.update_weights({LAST: tensors[LAST]}, partial=True)
            with pytest.raises(TimeoutError):
                held.result(0.2)
            llm.update_weights(tensors, "0")
            assert held.result().outputs == [run(fresh[1], P5, **SHORT)]


@pytest.mark.parametrize("spoil", [os.replace, shutil.copyfile])
def test_a_folder_that_is_saved_to_during_the_update_changes_nothing(
    llm, folders, tmp_path, monkeypatch, spoil
):
    for name, folder in zip("ab", folders, strict=False):
        shutil.copytree(folder, tmp_path / name)
    before, read, once = llm.fingerprint, np.fromfile, threading.Lock()

    def read_during_a_save(*arguments, **options):
        if once.acquire(blocking=False):
            spoil(tmp_path / "a/model.safetensors", tmp_path / "b/model.safetensors")
        return read(*arguments, **options)

    monkeypatch.setattr(np, "fromfile", read_during_a_save)
    with pytest.raises(InvalidRequestError, match="changed while it was being read"):
        llm.update_weights(tmp_path / "b")
    assert llm.fingerprint == before


def test_a_hundred_updates_leak_nothing(llm, tensors):
    sizes = []
    for _ in range(110):
        llm.update_weights(tensors)
        sizes.append(psutil.Process().memory_info().rss >> 20)
    assert min(sizes[-10:]) < max(sizes[:10]) + 16


def test_a_release_frees_the_memory_and_updates_leak_none(model):
    def resident():
        return psutil.Process().memory_info().rss >> 20

    with LLM(model) as llm:
        before = run(llm, sample_ids(40), **SHORT)
        run(llm, sample_ids(700), max_tokens=1)  # 15 MiB of KV.
        loaded = resident()
        llm.release(["kv_cache"])
        without_kv = resident()
        assert loaded - without_kv > 10
        llm.release(["weights"])
        assert without_kv - resident() > 250
        llm.resume()
        for _ in range(2):
            llm.update_weights(model, "0")
        assert run(llm, sample_ids(40), **SHORT) == before
        assert resident() < loaded + 128


def drafting(folder):
    return {"decoding_type": "Draft_Target", "speculative_model": folder, "max_draft_len": 3}


def check_drafts(llm, fresh):
    """The draft model is the target itself, so one with sound weights and KV is never wrong."""
    before = llm._engine.stats.latest.totals.drafted_tokens
    assert run(llm, sample_ids(99), **SHORT) == run(fresh, sample_ids(99), **SHORT)
    counts = totals(llm)
    assert counts["accepted_tokens"] == counts["drafted_tokens"] > before


def test_a_draft_model_lends_its_memory_and_comes_back(folders, fresh):
    with LLM(folders[0], speculative_config=drafting(folders[0])) as llm:
        own = llm._engine._loop._scheduler.speculator.proposer._runner
        check_drafts(llm, fresh[0])
        llm.release(discard_weights=True)
        assert not own._ops.weights.words.any()
        assert not own._pool[: 2**20].any()
        llm.resume()
        llm.update_weights(folders[0], "0")
        check_drafts(llm, fresh[0])


def test_a_release_that_the_target_refuses_leaves_the_draft_model_whole(folders, fresh, monkeypatch):
    room = [runner._park]

    def park_once(words):
        if not room:
            raise ConflictError("the disk is full")
        return room.pop()(words)

    monkeypatch.setattr(runner, "_park", park_once)
    with LLM(folders[0], speculative_config=drafting(folders[0])) as llm:
        with pytest.raises(ConflictError, match="full"):
            llm.release()
        check_drafts(llm, fresh[0])


def test_a_pause_holds_requests_and_the_clock_of_leases(folders, fresh):
    transfers = {
        "cache_transceiver_config": TRANSFERS["cache_transceiver_config"] | {"kv_transfer_timeout_ms": 500}
    }
    with LLM(folders[0], **transfers) as llm:
        llm.generate(sample_ids(40), SHORT, False, disaggregated_params={"request_type": "context_only"})
        llm.pause_generation()
        held, dropped = llm.generate_async(P5, SHORT), llm.generate_async(P5, SHORT)
        dropped.abort()
        assert dropped.result().outputs[0].finish_reason == "cancelled"
        with pytest.raises(TimeoutError):
            held.result(1)
        assert llm._engine.stats.latest.used_blocks > 0
        with pytest.raises(ConflictError, match="paused"):
            llm.update_weights(folders[1], in_flight="drain")
        llm.pause_generation("wait")  # It returns, though the held request cannot finish.
        llm.resume_generation()
        assert held.result().outputs == [run(fresh[0], P5, **SHORT)]
        eventually(lambda: llm._engine.stats.latest.used_blocks == 0)


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "cancelled")])
def test_a_pause_can_end_the_open_requests_first(llm, mode, reason):
    brake = Brake(llm)
    generated(llm, 2)
    llm.pause_generation(mode)
    assert brake.result.result(0).outputs[0].finish_reason == reason


def test_a_reset_empties_every_tier(folders, tmp_path):
    tiers = {
        "max_tokens": 256,
        "host_cache_size": 2**16,
        "disk_cache_size": 2**24,
        "disk_cache_path": tmp_path,
    }
    with LLM(folders[0], kv_cache_config=tiers) as llm:

        def cached():
            return [llm.generate(sample_ids(200, seed), SHORT, False).cached_tokens for seed in range(4)]

        cached()
        assert min(cached()) > 0
        llm.reset_prefix_cache()
        assert cached() == [0] * 4


def test_a_control_ends_with_its_engine(llm, folders):
    Brake(llm)
    threading.Thread(target=lambda: (eventually(lambda: llm._engine.is_holding), llm.shutdown())).start()
    with pytest.raises(EngineStoppedError):
        llm.update_weights(folders[1], in_flight="drain")
