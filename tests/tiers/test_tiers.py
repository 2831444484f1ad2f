"""Restored KV gives the solo run's bits, and a faulty disk costs a recompute and one warning."""

import contextlib
import logging
import os
import resource
import shutil
import sqlite3
import threading

import pytest
from live_servers import serving
from support import P5, eventually, ids, run, totals

from samebits import LLM, StartupError
from samebits.tiers import hierarchy
from samebits.tiers.database import Database

pytestmark = pytest.mark.usefixtures("single_threaded")

PARAMS = {"max_tokens": 8, "logprobs": 2, "ignore_eos": True, "temperature": 1, "seed": 0}
PROMPT, FILLER = ids(200), ids(240, 1)


def on_disk(folder, **more):
    return {"max_tokens": 256, "disk_cache_size": "100MB", "disk_cache_path": str(folder)} | more


def database(folder):
    return folder / f"samebits-kv-{os.getuid()}" / "blocks.sqlite"


def query(folder, statement):
    with contextlib.closing(sqlite3.connect(database(folder))) as connection, connection:
        return connection.execute(statement).fetchall()


def warnings(caplog):
    return [
        r.message for r in caplog.records if r.levelno >= logging.WARNING and "max_seq_len" not in r.message
    ]


@pytest.mark.parametrize("tiers", ["host", "disk", "both"])
def test_an_evicted_prompt_comes_back(truncated_model, truncated_solo, tmp_path, tiers):
    pool = {
        "host": {"max_tokens": 256, "host_cache_size": "5MB"},
        "disk": on_disk(tmp_path),
        "both": on_disk(tmp_path, host_cache_size="300KB"),
    }[tiers]
    with LLM(truncated_model, kv_cache_config=pool) as llm:
        _, _, again = (llm.generate(prompt, PARAMS) for prompt in (PROMPT, FILLER, PROMPT))
        assert (again.cached_tokens, totals(llm)["restored_tokens"]) == (199, 199)
    assert again.outputs == truncated_solo(PROMPT, PARAMS)


def test_a_clean_stop_saves_what_is_in_memory_privately(small_model, small_solo, tmp_path):
    for cached in (0, 199):
        with LLM(small_model, kv_cache_config=on_disk(tmp_path, max_tokens=4096)) as llm:
            result = llm.generate(PROMPT, PARAMS)
            assert (result.cached_tokens, result.outputs) == (cached, small_solo(PROMPT, PARAMS))
            assert llm.generate(PROMPT, PARAMS, cache_salt=f"other {cached}").cached_tokens == 0
    paths = [database(tmp_path).parent, *database(tmp_path).parent.iterdir()]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def test_two_servers_share_a_folder_that_survives_kill_9(truncated_model, tmp_path):
    def ask(engine, prompt):
        reply = engine.complete(prompt=prompt, **PARAMS)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    with serving(truncated_model) as reference:
        expected, pool = (199, ask(reference, PROMPT)[1]), on_disk(tmp_path)
    with (
        serving(truncated_model, kv_cache_config=pool) as first,
        serving(truncated_model, kv_cache_config=pool) as second,
    ):
        ask(first, PROMPT)
        ask(first, FILLER)
        eventually(lambda: query(tmp_path, "SELECT count(*) FROM entries") >= [(7,)])
        assert ask(second, PROMPT) == expected
        assert second.metric("kv_restored_tokens_total") == 199
        first.complete(prompt=[ids(240, seed) for seed in range(2, 6)], max_tokens=1)
    with serving(truncated_model, kv_cache_config=pool) as restarted:
        assert ask(restarted, PROMPT) == expected
        assert "disk" not in restarted.log


def test_the_folder_keeps_to_its_size_and_to_the_latest_blocks(model, tmp_path, monkeypatch):
    sizes, make_room = [], Database._make_room

    def folder_size():
        return sum(path.stat().st_size for path in database(tmp_path).parent.iterdir())

    def watch(self, num_bytes):  # Inside the transaction, where the journal is at its largest.
        make_room(self, num_bytes)
        sizes.append(folder_size())

    monkeypatch.setattr(Database, "_make_room", watch)
    with LLM(model, kv_cache_config=on_disk(tmp_path, disk_cache_size=10**7)) as llm:
        llm.generate([ids(200, seed) for seed in (3, 2, 1, 0)], {"max_tokens": 1})
    assert 0.7 * 10**7 < max(sizes) <= 10**7
    with LLM(model, kv_cache_config=on_disk(tmp_path, disk_cache_size=5 * 10**6)) as llm:
        assert 64 <= llm.generate(PROMPT, PARAMS).cached_tokens < 199
    assert folder_size() <= 5 * 10**6


@pytest.fixture
def filled(small_model, tmp_path):
    """A folder that holds PROMPT, and that prompt's answer."""
    with LLM(small_model, kv_cache_config=on_disk(tmp_path)) as llm:
        return tmp_path, run(llm, PROMPT, **PARAMS)


def overwrite(folder, at, data):
    with database(folder).open("r+b") as file:
        file.seek(at)
        file.write(data)


def change_blobs(expression):
    return lambda folder: query(folder, f"UPDATE blobs SET data = {expression} WHERE id % 2")


DAMAGE = {
    "truncated blocks": change_blobs("substr(data, 1, 999)"),
    "corrupt blocks": change_blobs("zeroblob(length(data))"),
    "one changed byte": change_blobs("CAST(substr(data, 1, 99) || x'55' || substr(data, 101) AS BLOB)"),
    "another version": change_blobs("CAST('sbkv9999' || substr(data, 9) AS BLOB)"),
    "blocks in the wrong place": change_blobs("(SELECT data FROM blobs WHERE id = 2)"),
    "a truncated file": lambda folder: os.truncate(database(folder), 100_000),
    "no database": lambda folder: overwrite(folder, 0, b"not a database at all"),
    "a zeroed index": lambda folder: overwrite(folder, 16_384, bytes(4 * 16_384)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_a_recompute_and_one_warning_and_heals(small_model, filled, caplog, damage):
    folder, expected = filled
    DAMAGE[damage](folder)
    for healed in (False, True):
        with LLM(small_model, kv_cache_config=on_disk(folder)) as llm:
            result = llm.generate(PROMPT, PARAMS)
            assert (result.outputs, result.cached_tokens == 199) == ([expected], healed)
    (warning,) = warnings(caplog)
    assert "damaged" in warning


def test_blocks_of_another_fingerprint_are_misses(small_model, filled, caplog):
    with LLM(small_model, dtype="float32", kv_cache_config=on_disk(filled[0])) as llm:
        assert llm.generate(PROMPT, PARAMS).cached_tokens == 0
    (warning,) = warnings(caplog)
    assert "another fingerprint" in warning


def test_blocks_of_another_size_are_misses(small_model, filled):
    with LLM(small_model, kv_cache_config=on_disk(filled[0], tokens_per_block=256)) as llm:
        result = llm.generate(PROMPT, PARAMS)
    assert (result.cached_tokens, result.outputs) == (0, [filled[1]])


def test_a_full_disk(model, tmp_path):
    with serving(model, kv_cache_config=on_disk(tmp_path)) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2 * 10**6,) * 2)
        first, _, _, again = (
            server.complete(prompt=p, **PARAMS)["choices"] for p in (PROMPT, FILLER, P5, PROMPT)
        )
        assert again == first
        eventually(lambda: "disk KV cache" in server.log)
        assert server.log.count("disk KV cache") == 1


def test_a_folder_that_turns_read_only_still_gives_what_it_has(small_model, filled, monkeypatch, caplog):
    # File modes do not bind root, so the file is opened as SQLite opens one that it cannot write.
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda path, *a, **k: connect(f"file:{path}?mode=ro", *a, uri=True, **k)
    )
    with LLM(small_model, kv_cache_config=on_disk(filled[0])) as llm:
        _, _, result = (llm.generate(prompt, PARAMS) for prompt in (FILLER, ids(240, 2), PROMPT))
    assert (result.cached_tokens, result.outputs) == (199, [filled[1]])
    (warning,) = warnings(caplog)
    assert "readonly" in warning


@pytest.fixture
def frozen_disk(monkeypatch, request):
    """Set once a read, or whichever method is named, is stuck."""
    stuck, thawed = threading.Event(), threading.Event()
    monkeypatch.setattr(
        Database, getattr(request, "param", "read"), lambda *_: stuck.set() or (thawed.wait() and None)
    )
    monkeypatch.setattr(hierarchy, "SPILL_SECONDS", 0)
    yield stuck
    thawed.set()


def test_a_frozen_disk_costs_a_recompute(small_model, filled, frozen_disk, monkeypatch, caplog):
    monkeypatch.setattr(hierarchy, "PATIENCE_SECONDS", 0.2)
    with LLM(small_model, kv_cache_config=on_disk(filled[0])) as llm:
        assert [run(llm, prompt, **PARAMS) for prompt in (PROMPT, FILLER, PROMPT)][::2] == [filled[1]] * 2
    (warning,) = warnings(caplog)
    assert "slow" in warning


@pytest.mark.parametrize("frozen_disk", ["write"], indirect=True)
def test_a_disk_stuck_in_a_write_is_waited_for_only_once(small_model, tmp_path, frozen_disk, monkeypatch):
    monkeypatch.setattr(hierarchy, "PATIENCE_SECONDS", 0.2)
    with LLM(small_model, kv_cache_config=on_disk(tmp_path)) as llm:
        llm.generate([PROMPT, FILLER], PARAMS)
        assert frozen_disk.wait(60)
        run(llm, ids(100, 2))
        monkeypatch.setattr(hierarchy, "PATIENCE_SECONDS", 1000)
        assert run(llm, ids(100, 3), **PARAMS).length == 8


def test_a_deleted_folder_is_made_again(small_model, tmp_path):
    with LLM(small_model, kv_cache_config=on_disk(tmp_path)) as llm:
        run(llm, FILLER)
        shutil.rmtree(database(tmp_path).parent)
        llm.generate([ids(200, 2), PROMPT], PARAMS)
    with LLM(small_model, kv_cache_config=on_disk(tmp_path)) as llm:
        assert llm.generate(PROMPT, PARAMS).cached_tokens == 199


def test_a_fetch_blocks_no_stream_and_can_be_aborted(small_model, filled, frozen_disk, monkeypatch):
    monkeypatch.setattr(hierarchy, "PATIENCE_SECONDS", 1000)
    with LLM(small_model, kv_cache_config=on_disk(filled[0], max_tokens=1024)) as llm:
        fetching = llm.generate_async(PROMPT, PARAMS)
        assert frozen_disk.wait(60)
        assert run(llm, [7], max_tokens=300, ignore_eos=True).length == 300
        fetching.abort()
        (output,) = fetching.result().outputs
        assert (output.finish_reason, output.length) == ("cancelled", 0)
        assert llm._engine.stats.latest.used_blocks == 0


def test_wrong_tier_settings_are_named(small_model, tmp_path):
    (tmp_path / "file").touch()
    database(tmp_path).parent.symlink_to(tmp_path)
    for pool, message in (
        ({"host_cache_size": 4}, "host_cache_size: is in bytes"),
        ({"host_cache_size": "999TB"}, "host_cache_size: KV would take"),
        ({"disk_cache_size": 10}, "disk_cache_size: is in bytes"),
        (on_disk(tmp_path / "file"), "disk_cache_path: .*Not a directory"),
        (on_disk(tmp_path), "disk_cache_path: .*is a link"),
    ):
        with pytest.raises(StartupError, match=message):
            LLM(small_model, kv_cache_config=pool)
