"""The launch configurations of the GEMM and attention kernels: defaults, and the table of `samebits tune`.

A configuration changes speed and no bit. The tuner keeps only those that do not, and the self-test checks it.
"""

import re
from pathlib import Path
from typing import Annotated

import msgspec
import torch
import triton

from samebits.errors import StartupError
from samebits.machine import cache_folder

type Positive = Annotated[int, msgspec.Meta(gt=0)]


class GemmConfig(msgspec.Struct, frozen=True, array_like=True):
    block_m: Positive  # Tokens.
    block_n: Positive  # Output features.
    block_k: Positive
    num_warps: Positive
    num_stages: Positive
    # Computes weights x activations, so that fewer than 64 tokens can use Hopper's wgmma instruction.
    swap_operands: bool = False

    def get_num_programs(self, num_rows: int, out_features: int) -> int:
        return triton.cdiv(num_rows, self.block_m) * triton.cdiv(out_features, self.block_n)


class AttentionConfig(msgspec.Struct, frozen=True, array_like=True):
    block_m: Positive  # Query tokens, times the query heads that share a KV head.
    num_warps: Positive
    num_stages: Positive
    programs_per_sm: Positive  # The size of the persistent grid.


class AttentionConfigs(msgspec.Struct, frozen=True):
    decode: AttentionConfig
    prefill: AttentionConfig


class TunedTable(msgspec.Struct):
    """`gemm` maps a problem's key to a configuration for each of some maximum numbers of rows."""

    gemm: dict[str, dict[int, GemmConfig]] = {}
    attention: dict[str, AttentionConfigs] = {}


# Largest first. These fit the 99 KiB of shared memory that every GPU since Ampere has.
PORTABLE_GEMM_CONFIGS = (
    GemmConfig(128, 128, 64, 8, 3),
    GemmConfig(64, 64, 64, 4, 4),
    GemmConfig(16, 32, 64, 4, 8),
)
HOPPER_GEMM_CONFIGS = (
    GemmConfig(128, 256, 64, 8, 4),
    GemmConfig(128, 128, 64, 8, 5),
    GemmConfig(64, 128, 64, 4, 8),
    GemmConfig(64, 64, 64, 4, 10),
    GemmConfig(64, 32, 64, 4, 12),
    GemmConfig(32, 32, 64, 4, 12),
    GemmConfig(16, 32, 64, 4, 12),
)
FLOAT32_GEMM_CONFIGS = (GemmConfig(32, 64, 32, 4, 2),)  # Without tensor cores.


def get_default_gemm_config(
    capability: tuple[int, int], num_sms: int, dtype: torch.dtype, num_rows: int, out_features: int
) -> GemmConfig:
    """The largest tile that `num_rows` fill and that leaves few SMs idle."""
    configs = HOPPER_GEMM_CONFIGS if capability == (9, 0) else PORTABLE_GEMM_CONFIGS
    candidates = FLOAT32_GEMM_CONFIGS if dtype == torch.float32 else configs
    for config in candidates:
        if config.block_m <= num_rows and config.get_num_programs(num_rows, out_features) >= 0.9 * num_sms:
            return config
    return candidates[-1]


def get_key_block_size(dtype: torch.dtype, padded_head_dim: int) -> int:
    """The keys in one step of the online softmax. It sets the bits, so it depends on the model alone."""
    return max(16, min(64, 16_384 // (padded_head_dim * dtype.itemsize)))


def get_default_attention_configs(
    dtype: torch.dtype, group_size: int, padded_head_dim: int
) -> AttentionConfigs:
    min_rows = max(16, triton.next_power_of_2(group_size))
    if dtype == torch.float32:
        config = AttentionConfig(min_rows, 8, 1, 2)
        return AttentionConfigs(config, config)
    prefill = AttentionConfig(max(min_rows, 128 if padded_head_dim <= 128 else 64), 8, 2, 1)
    return AttentionConfigs(AttentionConfig(min_rows, 4, 3, 2), prefill)


def get_table_path(gpu_name: str) -> Path:
    file_name = re.sub(r"[^\w.]+", "-", f"kernel configs {gpu_name} triton {triton.__version__}")
    return cache_folder() / f"{file_name}.json"


def read_tuned_table(gpu_name: str) -> TunedTable:
    """The table that `samebits tune` wrote for this GPU model and Triton version, or an empty one."""
    path = get_table_path(gpu_name)
    try:
        return msgspec.json.decode(path.read_bytes(), type=TunedTable)
    except FileNotFoundError, NotADirectoryError:
        return TunedTable()
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}; delete it, and run samebits tune again") from None
