"""Settings that bound memory, and how machines are divided among processes."""

import json

import pytest

from samebits import LLM, StartupError
from samebits.backends.device import Room
from samebits.cluster.supervisor import divide_defaults
from samebits.config import Settings
from samebits.devices import with_device_defaults
from samebits.engine.pool_plan import plan_pool
from samebits.models import record_program
from samebits.pipeline.placement import NodeShare

TOKEN_BYTES = 256  # 2 layers x (key, value) x 2 heads x 16 values x 2 bytes.
ROOM = Room(default=3200, most=64_000)


def count_pool_tokens(model, cache, **settings):
    program = record_program(json.loads((model / "config.json").read_text()))
    parsed = Settings.parse({"model": model, "device": "cpu", "kv_cache_config": cache} | settings)
    return plan_pool(parsed, program, ROOM).num_tokens


@pytest.mark.parametrize(
    ("cache", "settings", "expected"),
    [
        ({"max_gpu_total_bytes": 0}, {}, 3200),
        ({"max_gpu_total_bytes": "1GiB"}, {}, 3200),
        ({"max_gpu_total_bytes": 670 * TOKEN_BYTES}, {}, 640),
        ({"max_gpu_total_bytes": 640 * TOKEN_BYTES, "max_tokens": 10**12}, {}, 640),
        ({"max_gpu_total_bytes": 640 * TOKEN_BYTES, "max_tokens": 320}, {}, 320),
        ({"max_gpu_total_bytes": 640 * TOKEN_BYTES}, {"pipeline_parallel_size": 2}, 640),
        ({"max_gpu_total_bytes": 640 * TOKEN_BYTES}, {"pipeline_parallel_size": 2, "device": "cuda"}, 1280),
        ({"max_tokens": 6400}, {"device": "cuda"}, 6400),
        ({"max_tokens": 6400, "free_gpu_memory_fraction": 0.05}, {"device": "cuda"}, 3200),
    ],
)
def test_the_smallest_pool_limit_applies(small_model, cache, settings, expected):
    assert count_pool_tokens(small_model, cache, **settings) == expected


def test_a_draft_model_shares_max_gpu_total_bytes(small_model):
    drafts = {"decoding_type": "Draft_Target", "speculative_model": small_model}
    with LLM(small_model, kv_cache_config={"max_gpu_total_bytes": "1MiB"}, speculative_config=drafts) as llm:
        pools = [llm._engine.stats, llm._controls._lenders[0]._loop.stats]
        assert 0.95 * 2**20 < sum(stats.num_blocks * stats.block_bytes for stats in pools) <= 2**20


def test_an_engine_honors_max_gpu_total_bytes(small_model):
    with LLM(small_model, kv_cache_config={"max_gpu_total_bytes": "1MiB"}) as llm:
        stats = llm._engine.stats
        assert stats.num_blocks * stats.block_bytes == 1 << 20


@pytest.mark.parametrize(
    ("limit", "settings", "message"),
    [
        (100, {}, "max_gpu_total_bytes: is 100, and 32 tokens need 8192 bytes"),
        (1 << 16, {"max_seq_len": 1000}, "raise kv_cache_config.max_tokens or max_gpu_total_bytes"),
        (0, {"tokenizer_mode": "deepseek_v32"}, "tokenizer_mode: not supported"),
    ],
)
def test_a_setting_that_cannot_be_honored_is_named(small_model, limit, settings, message):
    with pytest.raises(StartupError, match=message):
        count_pool_tokens(small_model, {"max_gpu_total_bytes": limit}, **settings)


def test_a_share_is_limited_by_the_cores_of_the_node(monkeypatch):
    monkeypatch.setattr("samebits.pipeline.placement.usable_cores", lambda: 8)
    assert [NodeShare(cpu_count, 2).count_cores() for cpu_count in (1, 6, 32)] == [1, 3, 4]


def test_only_defaults_are_divided_among_workers():
    divided = divide_defaults({"pipeline_parallel_size": 2}, 8, 5)
    assert (divided["num_threads"], divided["kv_cache_config"]) == (4, {"memory_fraction": 0.05})
    given = {"num_threads": 3, "kv_cache_config": {"memory_fraction": 0.5}}
    assert divide_defaults(given, 8, 5) == given


def test_ray_stages_need_no_gpu_in_the_driver():
    values = {"model": "m", "device": "cuda", "pipeline_parallel_size": 2, "orchestrator_type": "ray"}
    resolved = with_device_defaults(Settings.parse(values))
    assert (resolved.device, resolved.max_batch_size) == ("cuda", 1024)
