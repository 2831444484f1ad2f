"""Local stages give one process's bits."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import families
import psutil
import pytest
from model_files import random_model
from support import P5, PROSE, TRANSFERS, eventually, ids, run, totals

from samebits import LLM, EngineStoppedError, StartupError
from samebits.backends.program import Attention
from samebits.errors import DeviceLostError
from samebits.models import record_program
from samebits.models.files import ModelFiles
from samebits.pipeline import channel
from samebits.pipeline.handshake import accept_engine, connect_to_stage
from samebits.pipeline.partition import partition
from samebits.pipeline.remote import SLOW_SECONDS, Placed, RemoteStage

SCORED = {"logprobs": 2, "ignore_eos": True, "max_tokens": 40, "seed": 1}
REQUESTS = [
    (ids(60, 1), SCORED | {"temperature": 1, "n": 3, "frequency_penalty": 0.7, "prompt_logprobs": 1}),
    (ids(50, 2), SCORED | {"use_beam_search": True, "n": 3, "max_tokens": 12}),
    ([5, 6, 7] * 20, SCORED | {"logit_bias": {5: 9, 6: 9}}),
    (P5, SCORED | {"temperature": 1, "logits_processor": lambda _, logits, *rest: logits * 2}),
    (P5, SCORED | {"temperature": 1, "ignore_eos": False, "guided_decoding": {"regex": "(ab|cd){9}"}}),
    (ids(200, 3), SCORED | {"top_p": 0.8}),
]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    random_model(folder, num_hidden_layers=5)
    return folder


def outputs(llm):
    return [
        result.outputs for result in llm.generate(*map(list, zip(*REQUESTS, strict=True)), use_tqdm=False)
    ]


def stages_of_this_process():
    return [child for child in psutil.Process().children() if "samebits.pipeline" in child.cmdline()]


@pytest.mark.parametrize(
    ("stages", "counts", "drafts"),
    [(2, None, "NGram"), (3, [3, 1, 1], "Draft_Target"), (5, None, "NGram")],
)
def test_under_preemption_with_every_feature(deep, stages, counts, drafts):
    pool = {"max_tokens": 288, "tokens_per_block": 16, "host_cache_size": 2**24}
    speculation = {"decoding_type": drafts, "max_draft_len": 3}
    speculation |= {"speculative_model": deep} if drafts == "Draft_Target" else {}
    settings = {"pipeline_parallel_size": stages, "pp_partition": counts, "speculative_config": speculation}
    with LLM(deep) as whole, LLM(deep, kv_cache_config=pool, max_num_tokens=48, **settings) as staged:
        assert outputs(staged) == outputs(staged) == outputs(whole)
        assert staged.fingerprint == whole.fingerprint
        counts = totals(staged)
        assert len(stages_of_this_process()) == stages
    assert min(counts[name] for name in ("preemptions", "restored_tokens", "accepted_tokens")) > 0
    assert not stages_of_this_process()


@pytest.mark.parametrize("case", ["gemma3", "qwen3-moe", "gpt2"])
def test_other_families(case, tmp_path):
    families.build(case, tmp_path)
    with families.load(tmp_path) as whole, families.load(tmp_path, pipeline_parallel_size=2) as staged:
        assert run(staged, families.tokens(60), **SCORED) == run(whole, families.tokens(60), **SCORED)


def test_the_real_model_is_split_by_work_and_streams_by_halves(model, solo):
    parts = partition(record_program(ModelFiles(str(model)).json("config.json")), 2, None)
    assert [sum(isinstance(op, Attention) for op in part.program.ops) for part in parts] == [19, 11]
    with LLM(model, pipeline_parallel_size=2, speculative_config=None) as llm:
        results = llm.generate([PROSE[:40]] * 8, SCORED, use_tqdm=False)
        sizes = [step["numScheduledTokens"] for step in llm.get_stats()]
    assert results[7].outputs == solo(PROSE[:40], SCORED)
    assert sizes.count(4) > 70


def test_kv_moves_between_workers_with_other_stages(deep):
    with (
        LLM(deep, pipeline_parallel_size=2, **TRANSFERS) as prefill,
        LLM(deep, pipeline_parallel_size=3, **TRANSFERS) as decode,
    ):
        context = prefill.generate(
            ids(99), SCORED, False, disaggregated_params={"request_type": "context_only"}
        )
        context.disaggregated_params.request_type = "generation_only"
        result = decode.generate(ids(99), SCORED, False, disaggregated_params=context.disaggregated_params)
    with LLM(deep) as whole:
        assert (result.cached_tokens, result.outputs) == (98, [run(whole, ids(99), **SCORED)])


def test_a_remote_stage_turns_away_all_but_its_engine():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        address, accepted = listener.getsockname(), pool.submit(accept_engine, listener, b"secret")
        socket.create_connection(address).close()
        with pytest.raises(ConnectionError):
            connect_to_stage(address, b"another")
        with connect_to_stage(address, b"secret") as ours, accepted.result() as theirs:
            assert theirs.getpeername() == ours.getsockname()


def test_an_engine_refuses_a_stage_that_lacks_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        connected = pool.submit(connect_to_stage, listener.getsockname(), b"secret")
        with listener.accept()[0] as impostor:
            impostor.sendall(bytes(16))
            impostor.sendall(impostor.makefile("rb").read(48)[16:])  # The engine's own proof, sent back.
            with pytest.raises(ConnectionError, match="lacks the cluster key"):
                connected.result()


def test_stages_end_with_a_killed_engine(deep):
    script = f"import samebits; llm = samebits.LLM({str(deep)!r}, pipeline_parallel_size=2); print(); input()"
    with psutil.Popen(
        [sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as engine:
        engine.stdout.readline()
        stages = engine.children()
        engine.kill()
    assert len(stages) == 2
    eventually(lambda: all(not stage.is_running() or stage.status() == "zombie" for stage in stages))


@pytest.mark.parametrize(("fault", "words"), [("kill", "closed|reset"), ("suspend", "silent")])
def test_a_dead_or_frozen_stage_fails_the_requests(deep, fault, words):
    with LLM(deep, pipeline_parallel_size=2) as llm:
        stream = llm.generate_async(P5, {"max_tokens": 8000, "ignore_eos": True}, streaming=True)
        next(iter(stream))
        getattr(stages_of_this_process()[1], fault)()
        with pytest.raises(EngineStoppedError, match=f"pipeline stage 1 is lost: .*({words})"):
            stream.result(30)
    assert not stages_of_this_process()


@pytest.mark.parametrize(
    ("call", "seconds"), [("run_stage", channel.SILENCE_SECONDS), ("open", SLOW_SECONDS)]
)
def test_a_stage_may_be_silent_for_longer_in_a_slow_call_but_not_for_ever(call, seconds, monkeypatch):
    is_asked = threading.Event()
    # Once the call is open, each wait for the stage runs out at once.
    silent = SimpleNamespace(register=lambda *_: None, poll=lambda _: not is_asked.wait())
    monkeypatch.setattr(channel, "select", SimpleNamespace(poll=lambda: silent, POLLIN=0))
    ours, theirs = socket.socketpair()
    stage = RemoteStage("stage", Placed(ours, (0, 1), [], theirs.close), lambda _: None)
    answer = stage.submit(call)
    is_asked.set()
    with contextlib.closing(stage), pytest.raises(DeviceLostError, match=f"silent for {seconds} s"):
        answer.result(30)


def test_an_idle_engine_notices_too(deep):
    with LLM(deep, pipeline_parallel_size=2) as llm:
        stages_of_this_process()[0].kill()
        eventually(lambda: llm._engine.stopped)
        with pytest.raises(EngineStoppedError, match="stage 0"):
            llm.pause_generation()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pipeline_parallel_size": 6}, "only 5 layers"),
        ({"pipeline_parallel_size": 2, "pp_partition": [2, 2]}, "adds up to 4"),
        ({"pp_partition": [2, 3]}, "one entry for each stage"),
        ({"pipeline_parallel_size": 2, "kv_cache_config": {"max_tokens": 10**12}}, "GiB"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_process(deep, settings, words):
    with pytest.raises(StartupError, match=words):
        LLM(deep, **settings)
    assert not stages_of_this_process()
