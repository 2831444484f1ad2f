"""How a back end reads weights. NumPy has no bf16, so a `uint16` array holds its bits."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from samebits.backends.program import KvGroups, Program, Weight

STORAGE: dict[str, np.dtype] = {"bfloat16": np.dtype(np.uint16), "float32": np.dtype(np.float32)}
SLAB_ROWS = 512  # Rows read at a time, which bounds the memory that loading takes.


class TensorSource(Protocol):
    def check(self, weight: Weight) -> None:
        """Raise StartupError unless the tensor exists, with this shape and a float type."""

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        """Some of the tensor's rows, in the type that they are stored in."""


def read_slabs(source: TensorSource, weight: Weight, dtype: str) -> Iterator[tuple[int, np.ndarray]]:
    """A tensor in the run's dtype, as runs of rows with the index of their first. A vector is one run."""
    for start, stop in iterate_row_ranges(weight):
        yield start, convert(source.read(weight, start, stop), dtype)


def iterate_row_ranges(weight: Weight) -> Iterator[tuple[int, int]]:
    num_rows = weight.shape[0]
    height = num_rows if len(weight.shape) == 1 else SLAB_ROWS
    for start in range(0, num_rows, height):
        yield start, min(start + height, num_rows)


def is_finite(values: np.ndarray) -> bool:
    if values.dtype == np.uint16:
        return bool((values & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())


def convert(values: np.ndarray, dtype: str) -> np.ndarray:
    """Widening is exact. Narrowing to bf16 rounds to nearest, ties to even."""
    if values.dtype == STORAGE[dtype]:
        return values
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    values = values.astype(np.float32, copy=False)
    if dtype == "float32":
        return values
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def bytes_per_token(program: Program, dtype: str) -> int:
    """Of KV."""
    groups = program.kv_groups()
    return len(groups.windows) * groups.num_slots * slot_bytes(groups, 1, dtype)


def slot_bytes(groups: KvGroups, num_tokens: int, dtype: str) -> int:
    """Of one layer's KV."""
    return groups.slot_values * num_tokens * STORAGE[dtype].itemsize
