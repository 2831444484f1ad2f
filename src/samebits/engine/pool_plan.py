"""Sizes the KV pool and its tiers from the settings, before any weight is loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path

from samebits.backends.device import Room
from samebits.backends.program import Program
from samebits.backends.tensors import bytes_per_token
from samebits.config import KvCacheConfig, Settings
from samebits.core.geometry import Geometry
from samebits.errors import StartupError
from samebits.machine import cache_folder, usable_memory
from samebits.pipeline.partition import partition
from samebits.tiers.database import private_file, smallest_size
from samebits.tiers.disk import DiskTier
from samebits.tiers.hierarchy import Peers, Tiers

logger = logging.getLogger(__name__)

DRAFT_SPARE_TOKENS = 32  # A draft model's pool exceeds the target's by at most this many tokens.


@dataclass(frozen=True)
class PoolPlan:
    geometry: Geometry
    block_bytes: int
    max_seq_len: int
    host_bytes: int
    disk_bytes: int
    disk_file: Path | None

    @property
    def num_tokens(self) -> int:
        """With KV in every layer."""
        return self.geometry.num_blocks // len(self.geometry.windows) * self.geometry.block_size

    def open_tiers(self, fingerprint: str, peers: Peers | None) -> Tiers:
        disk = DiskTier(self.disk_file, self.disk_bytes, fingerprint) if self.disk_file else None
        return Tiers(self.block_bytes, self.host_bytes, disk, peers)


def plan_pool(settings: Settings, program: Program, room: Room, draft: Program | None = None) -> PoolPlan:
    config, groups = settings.kv_cache_config, program.kv_groups()
    column_bytes = bytes_per_token(program, settings.dtype) * config.tokens_per_block
    block_bytes = column_bytes // len(groups.windows)
    num_blocks = _blocks_per_group(settings, program, column_bytes, room, draft) * len(groups.windows)
    geometry = Geometry(num_blocks, config.tokens_per_block, groups.windows)
    max_seq_len = _max_seq_len(settings, program, geometry)
    geometry = geometry.with_reach(max(settings.plans_in_flight, 2) * settings.max_num_tokens, max_seq_len)

    host_bytes, disk_bytes = _tier_sizes(config, block_bytes)
    try:
        disk_file = private_file(Path(config.disk_cache_path or cache_folder())) if disk_bytes else None
    except OSError as error:
        raise _wrong("disk_cache_path", str(error)) from None
    return PoolPlan(geometry, block_bytes, max_seq_len, host_bytes, disk_bytes, disk_file)


def _wrong(name: str, problem: str) -> StartupError:
    return StartupError(f"setting kv_cache_config.{name}: {problem}")


def _blocks_per_group(
    settings: Settings, program: Program, column_bytes: int, room: Room, draft: Program | None
) -> int:
    """`column_bytes` is the size of one block in each group."""
    config = settings.kv_cache_config
    size = config.tokens_per_block
    count = (config.max_tokens or room.default) // size
    if settings.device == "cuda" and "free_gpu_memory_fraction" in config.model_fields_set:
        count = min(count, room.default // size)
    if not count:
        raise _wrong("max_tokens", f"must hold one block of {size}")
    is_in_host_memory = settings.device == "cpu" and not settings.has_ray_stages
    if limit := config.max_gpu_total_bytes:
        device_bytes = column_bytes if is_in_host_memory else _get_stage_token_bytes(settings, program) * size
        draft_token_bytes = bytes_per_token(draft, settings.dtype) if draft else 0
        device_bytes += draft_token_bytes * size
        spare_bytes = draft_token_bytes * DRAFT_SPARE_TOKENS
        if limit < (min_bytes := device_bytes + spare_bytes):
            raise _wrong("max_gpu_total_bytes", f"is {limit}, and {size} tokens need {min_bytes} bytes")
        count = min(count, (limit - spare_bytes) // device_bytes)
    on_host = count * column_bytes * is_in_host_memory + config.host_cache_size
    for name, needed, memory in (
        ("max_tokens", count * column_bytes, room.most * column_bytes // size),
        ("host_cache_size", on_host, usable_memory()),
    ):
        if needed > memory:
            raise _wrong(name, f"KV would take {needed / 2**30:.1f} GiB, and there are {memory / 2**30:.1f}")
    return count


def _get_stage_token_bytes(settings: Settings, program: Program) -> int:
    """The size of one token's KV in the largest pipeline stage."""
    stages = partition(program, settings.pipeline_parallel_size, settings.pp_partition)
    return max(bytes_per_token(stage.program, settings.dtype) for stage in stages)


def _max_seq_len(settings: Settings, program: Program, geometry: Geometry) -> int:
    wanted = settings.max_seq_len or program.max_positions
    if wanted > program.max_positions:
        raise StartupError(f"setting max_seq_len: this model's limit is {program.max_positions}")
    if (longest := geometry.longest_sequence(wanted)) == wanted:
        return wanted
    if settings.max_seq_len:
        limits = "max_tokens" + " or max_gpu_total_bytes" * bool(settings.kv_cache_config.max_gpu_total_bytes)
        raise StartupError(
            f"setting max_seq_len: the KV cache holds {longest} tokens; raise kv_cache_config.{limits}"
        )
    logger.warning("max_seq_len is lowered from %d to %d, which is what the KV cache holds", wanted, longest)
    return longest


def _tier_sizes(config: KvCacheConfig, block_bytes: int) -> tuple[int, int]:
    if not config.enable_block_reuse and (config.host_cache_size or config.disk_cache_size):
        logger.warning("With enable_block_reuse off, the host and disk caches are not used")
        return 0, 0
    for name, least in (("host_cache_size", block_bytes), ("disk_cache_size", smallest_size(block_bytes))):
        if 0 < getattr(config, name) < least:
            raise _wrong(name, f"is in bytes, and one block needs {least}")
    return config.host_cache_size, config.disk_cache_size
