"""Prints this CPU's FLOP and bytes a second. `limits.py` runs it, with the variables that choose a build."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from samebits.backends.cpu.kernels.pointers import f32_at, i64_at, narrow_at
from samebits.backends.cpu.kernels.tile import Rows, Strips, multiply
from samebits.backends.cpu.kernels.vectors import fma, load, store
from samebits.backends.cpu.layout import LANES, PANEL, TILE_ROWS, WORD_BYTES
from samebits.backends.cpu.memory import reserve
from samebits.backends.tensors import convert
from samebits.machine import usable_cores

DEPTH, ROUNDS, SHARE_BYTES = 96, 100_000, 256 << 20


@numba.njit(nogil=True)
def run_tiles(address, height, step, count):
    """The engine's own tile, on panels that lie `step` bytes apart."""
    table, out = i64_at(address), Rows(f32_at(address + WORD_BYTES), PANEL)
    left = Rows(narrow_at(address + 8192), 2 * DEPTH)
    for index in range(count):
        table[0] = address + 16_384 + index * step
        ahead = Strips(table, 0, 8192 if step else 0, 4 * LANES, WORD_BYTES)
        multiply(height, left, out, Strips(table, 0, 0, 4 * LANES, WORD_BYTES), ahead, 1, DEPTH)


@numba.njit(nogil=True)
def run_fmas(address, count):
    """With no bf16 instruction this is the ceiling, since the tile has to unpack its operands too."""
    at = f32_at(address + 16_384)
    a, b, c, d, e, f = load(at), load(at + 1), load(at + 2), load(at + 3), load(at + 4), load(at + 5)
    for _ in range(count):
        a, b, c = fma(a, 0.5, 1.0), fma(b, 0.5, 1.0), fma(c, 0.5, 1.0)
        d, e, f = fma(d, 0.5, 1.0), fma(e, 0.5, 1.0), fma(f, 0.5, 1.0)
    store(f32_at(address), a + b + c + d + e + f)


def main():
    shares = [reserve(SHARE_BYTES + 32_768, "a probe").view(np.uint16) for _ in range(usable_cores())]
    weights = convert(np.random.default_rng(0).standard_normal(16_384, np.float32), "bfloat16")
    for share in shares:  # Some machines move simpler data faster.
        share.reshape(-1, len(weights))[:] = weights

    def rate(amount, job, *arguments):
        laps = []
        with ThreadPoolExecutor(len(shares)) as pool:
            for _ in range(15):
                start = time.perf_counter()
                list(pool.map(lambda share: job(share.ctypes.data, *arguments), shares))
                laps.append(time.perf_counter() - start)
        return amount * len(shares) / np.percentile(laps, 25)

    panel_bytes, count = DEPTH * WORD_BYTES, 50 * ROUNDS
    tiles = rate(ROUNDS * TILE_ROWS * panel_bytes, run_tiles, TILE_ROWS, 0, ROUNDS)
    fmas = rate(count * 6 * 2 * LANES, run_fmas, count)
    print(max(tiles, fmas), rate(SHARE_BYTES, run_tiles, 1, panel_bytes, SHARE_BYTES // panel_bytes))


if __name__ == "__main__":
    main()
