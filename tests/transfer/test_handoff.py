"""Two engines in one process, with real TCP between them."""

import contextlib
import socket
import time
from types import SimpleNamespace

import msgspec
import pytest
from support import P5, TRANSFERS, eventually, ids, run, totals

from samebits import LLM, DisaggregatedParams, InvalidRequestError, StartupError
from samebits.transfer import exchange
from samebits.transfer.cluster_key import ClusterKey
from samebits.transfer.handoff import Handoff
from samebits.transfer.tcp import TcpTransport

pytestmark = pytest.mark.usefixtures("single_threaded")

CONTEXT = DisaggregatedParams(request_type="context_only")
PARAMS = {"max_tokens": 12, "temperature": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def cluster_key(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "ours" * 4)


@contextlib.contextmanager
def pair(model, prefill=None, decode=None, **both):
    with (
        LLM(model, **TRANSFERS | both | (prefill or {})) as first,
        LLM(model, **TRANSFERS | both | (decode or {})) as second,
    ):
        yield first, second


def prefilled(llm, prompt, params=PARAMS):
    handoff = (
        llm.generate(prompt, params, False, disaggregated_params=CONTEXT).outputs[0].disaggregated_params
    )
    handoff.request_type = "generation_only"
    return handoff


def used_blocks(llm):
    return llm._engine.stats.latest.used_blocks


def failures(llm):
    return llm._model.exchange.num_failures


@pytest.mark.parametrize(("first", "second"), [(2, 2), (0, None), (None, 3)])
def test_logprobs_work_whichever_side_asks_and_the_seed_travels(small_model, small_solo, first, second):
    with pair(small_model) as (prefill, decode):
        handoff = prefilled(
            prefill, ids(70), PARAMS | {"logprobs": first, "logprobs_simple_format": first == 0, "n": 2}
        )
        assert used_blocks(prefill) == 3
        result = decode.generate(ids(70), PARAMS | {"logprobs": second, "n": 2}, disaggregated_params=handoff)
        assert totals(decode)["transferred_tokens"] == result.cached_tokens == 69
        eventually(lambda: used_blocks(prefill) == 0)
    seeded = PARAMS | {"seed": result.outputs[0].seed, "n": 2}
    assert result.outputs == small_solo(ids(70), seeded | {"logprobs": second})
    asked = small_solo(ids(70), seeded | {"logprobs": first, "logprobs_simple_format": first == 0})
    assert handoff.first_gen_tokens == [output.token_ids[0] for output in asked]
    assert handoff.first_gen_log_probs == (
        None if first is None else [output.logprobs[0] for output in asked]
    )


NO_REUSE = {"kv_cache_config": {"enable_block_reuse": False}}
SETUPS = {
    "reuse off": (NO_REUSE, NO_REUSE),
    "reuse off to prefill": (NO_REUSE, {}),
    "reuse off to decode": ({}, NO_REUSE),
    "windows": ({"kv_cache_config": {"max_attention_window": [33, 8192]}},) * 2,
    "tiers and preemption": ({"kv_cache_config": {"max_tokens": 256, "host_cache_size": "1MB"}},) * 2,
}


@pytest.mark.parametrize("setup", SETUPS)
def test_beams_and_samples_cross_with_any_cache(small_model, setup):
    beams = {"use_beam_search": True, "best_of": 3, "max_tokens": 20, "logprobs": 1}
    requests = [(ids(96), beams), (ids(90, 1), PARAMS | {"n": 4, "seed": 1, "max_tokens": 80})]
    with pair(small_model, *SETUPS[setup]) as (prefill, decode):
        handoffs = [prefilled(prefill, *request) for request in requests]
        results = decode.generate(*map(list, zip(*requests, strict=True)), disaggregated_params=handoffs)
        counts = totals(decode)
        assert [result.outputs for result in results] == [
            prefill.generate(*r, cache_salt="x").outputs for r in requests
        ]
    # One that is preempted while it fetches computes the rest of its prompt itself.
    assert counts["transferred_tokens"] == 95 + 89 or (counts["preemptions"] and counts["transferred_tokens"])
    assert bool(counts["preemptions"]) == ("preemption" in setup)
    scores = handoffs[0].first_gen_cum_log_probs
    assert scores == [
        entry[token].logprob
        for token, entry in zip(handoffs[0].first_gen_tokens, handoffs[0].first_gen_log_probs, strict=True)
    ]
    assert len(scores) == 3


def test_only_what_the_receiver_lacks_moves(small_model):
    with pair(small_model) as (prefill, decode):
        run(decode, ids(70), max_tokens=1)
        for moved in (100 - 64 - 1, 0):
            before = decode._engine.stats.latest.totals.transferred_tokens
            decode.generate(ids(100), PARAMS, disaggregated_params=prefilled(prefill, ids(100)))
            assert totals(decode)["transferred_tokens"] - before == moved
            eventually(lambda: used_blocks(prefill) == 0)
        assert failures(decode) == 0


def test_a_lease_expires_and_a_peer_that_keeps_failing_is_warned_about(small_model, caplog):
    brief = {"cache_transceiver_config": {"backend": "UCX", "kv_transfer_timeout_ms": 50}}
    with pair(small_model, brief) as (prefill, decode):
        for seed in range(4):
            params = PARAMS | {"seed": seed}
            handoff = prefilled(prefill, ids(99, seed), params)
            eventually(lambda: used_blocks(prefill) == 0)
            result = decode.generate(ids(99, seed), params, disaggregated_params=handoff)
            assert (result.cached_tokens, result.outputs) == (
                0,
                prefill.generate(ids(99, seed), params).outputs,
            )
        assert failures(decode) == 4
    assert caplog.text.count("keep failing") == 1


def test_a_frozen_peer_is_rested_and_then_tried_again(small_model, monkeypatch):
    clock, calls = SimpleNamespace(time=time.time, monotonic=lambda: 0), []
    monkeypatch.setattr(exchange, "time", clock)

    def frozen(*_):
        calls.append(1)
        raise TimeoutError

    with pair(small_model) as (prefill, decode):

        def cached_tokens(seed):
            prompt, params = ids(99, seed), PARAMS | {"seed": seed}
            result = decode.generate(prompt, params, disaggregated_params=prefilled(prefill, prompt, params))
            assert result.outputs == [run(prefill, prompt, **params)]
            return result.cached_tokens

        with monkeypatch.context() as freeze:
            freeze.setattr(TcpTransport, "fetch", frozen)
            assert [cached_tokens(seed) for seed in range(5)] == [0] * 5
        assert (len(calls), failures(decode)) == (exchange.WARN_AFTER_FAILURES, 5)
        clock.monotonic = lambda: exchange.REST_SECONDS
        assert cached_tokens(5) == 98


def test_a_lease_holds_off_later_requests_and_yields_to_earlier_ones(small_model):
    with LLM(small_model, **TRANSFERS, kv_cache_config={"max_tokens": 256}) as llm:
        prefilled(llm, ids(200))
        later = llm.generate_async(ids(200, 1), PARAMS)
        with pytest.raises(TimeoutError):
            later.result(0.2)
        assert llm.generate(ids(200, 2), PARAMS, priority=1).finished
        assert later.result().finished
        assert used_blocks(llm) == 0


def test_a_bad_handoff_is_refused_and_an_expired_one_connects_nowhere(small_model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as trap, LLM(small_model, **TRANSFERS) as llm:
        fields = {
            "host": "127.0.0.1",
            "port": trap.getsockname()[1],
            "lease_id": 1,
            "seed": 0,
            "is_private": False,
        }
        handoff, ours = Handoff(**fields, expires=4e9, identity=llm._model.identity.parts), ClusterKey(None)
        monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "theirs" * 4)
        foreign = msgspec.structs.replace(handoff, identity=handoff.identity | {"dtype": "other"})

        def submit(state):
            return llm.generate(
                ids(50), disaggregated_params={"request_type": "generation_only", "opaque_state": state}
            )

        for state, message in (
            (None, "is missing"),
            (handoff.sign(ClusterKey(None)), "not signed with this cluster's key"),
            (handoff.sign(ours)[:-1] + b"x", "is damaged"),
            (foreign.sign(ours), "differs from this one in: dtype"),
        ):
            with pytest.raises(InvalidRequestError, match=f"disaggregated_params.opaque_state: .*{message}"):
                submit(state)
        assert submit(msgspec.structs.replace(handoff, expires=1.0).sign(ours)).finished
        assert failures(llm) == 1
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_the_kv_port_gives_nothing_without_the_key_even_to_one_with_a_handoff(small_model, monkeypatch):
    with LLM(small_model, **TRANSFERS) as llm:
        state = prefilled(llm, ids(99)).opaque_state
        handoff = llm._model.exchange.accept(state)
        monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "theirs" * 4)
        monkeypatch.setattr(Handoff, "sign", lambda *_: state)
        outsider = TcpTransport(ClusterKey(None), "127.0.0.1", 0, 5, 2**20)
        with contextlib.closing(outsider), pytest.raises(OSError, match="closed"):
            list(outsider.fetch(handoff, lambda keys: pytest.fail("it saw the keys")))
        assert used_blocks(llm) == 4


def test_a_worker_without_a_backend_says_so(llm):
    with pytest.raises(InvalidRequestError, match="cache_transceiver_config"):
        llm.generate(P5, disaggregated_params=CONTEXT)


def test_the_key_file_is_shared_and_private(tmp_path, monkeypatch):
    monkeypatch.delenv("SAMEBITS_CLUSTER_KEY")
    assert ClusterKey(tmp_path).bearer == ClusterKey(tmp_path).bearer != ClusterKey(tmp_path / "other").bearer
    assert (tmp_path / "cluster.key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "cluster.key").chmod(0o644)
    with pytest.raises(StartupError, match="yours alone"):
        ClusterKey(tmp_path)


def test_a_key_that_could_be_guessed_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "secret")
    with pytest.raises(StartupError, match="at least 16"):
        ClusterKey(tmp_path)
