"""The least time that this machine could take for a workload, in 16-bit weights and KV."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from workloads import ENDING_TOKENS

from samebits.backends.cpu.library import build_environment
from samebits.backends.program import Attention, num_read
from samebits.backends.tensors import bytes_per_token


class Ceilings(NamedTuple):
    flop: float
    bytes: float

    @classmethod
    def measure(cls):
        command = [sys.executable, Path(__file__).with_name("ceilings.py")]
        return cls(*map(float, subprocess.check_output(command, env=build_environment("bfloat16")).split()))

    def __str__(self):
        return f"{self.flop / 1e9:,.0f} GFLOP/s and {self.bytes / 1e9:.0f} GB/s"


def least_seconds(workload, program, ceilings, num_waves=1):
    """Each step takes its FLOP or its bytes, whichever is slower. A shared prefix counts once.

    With `num_waves`, only that part of the requests fits in memory at a time.
    """
    weights, head = 2 * program.num_weights(), 2 * num_read(program.ops[-1])  # Bytes, and FLOP a token.
    key_flop = sum(4 * op.out.width for op in program.ops if isinstance(op, Attention))
    key_bytes = bytes_per_token(program, "bfloat16")
    prompts, length = workload.num_requests / num_waves, workload.tokens_in
    sequences = prompts * workload.options.get("n", 1)

    def step(flop, num_keys):
        return max(flop / ceilings.flop, (weights + key_bytes * num_keys) / ceilings.bytes)

    positions = [*range(length)] + [*range(length, length + ENDING_TOKENS)] * workload.endings
    heads = len(positions) if workload.options.get("echo") else 1
    prefill = step(
        prompts * (len(positions) * (weights - head) + heads * head + key_flop * sum(positions)), 0
    )
    decode = sum(
        step(sequences * (weights + key_flop * (length + new)), prompts * length + sequences * new)
        for new in range(1, workload.tokens_out)
    )
    return num_waves * (prefill + decode)
