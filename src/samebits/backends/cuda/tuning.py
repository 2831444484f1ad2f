"""Times kernel configurations for one model, and writes the fastest that keep the bits to the tuned table."""

import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial

import msgspec
import torch
import triton
from msgspec.structs import replace
from triton.runtime.errors import TritonError

from samebits.backends.cuda import layout
from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.gemm import GemmProblem, select_gemm_config
from samebits.backends.cuda.harness import AttentionHarness, GemmHarness, are_bit_equal, list_gemms
from samebits.backends.cuda.kernel_configs import (
    AttentionConfig,
    GemmConfig,
    get_table_path,
)
from samebits.backends.cuda.lowering import get_attention_key, select_attention_configs
from samebits.backends.cuda.runner import padded_sizes
from samebits.backends.program import Attention, Program
from samebits.errors import StartupError

GEMM_CANDIDATES = [GemmConfig(*fields, swap_operands=True) for fields in [
    (16, 64, 128, 4, 5), (16, 64, 256, 4, 5), (16, 128, 64, 4, 5),
    (32, 64, 128, 4, 4), (32, 64, 256, 4, 4), (32, 128, 64, 4, 5),
]] + [GemmConfig(*fields) for fields in [
    (16, 16, 256, 2, 6), (16, 32, 128, 4, 8), (16, 32, 256, 2, 4), (16, 32, 256, 4, 6), (16, 64, 128, 4, 4),
    (32, 32, 256, 4, 6),
    (64, 16, 256, 4, 5), (64, 32, 128, 4, 8), (64, 32, 256, 4, 4), (64, 64, 128, 4, 3), (64, 64, 128, 4, 6),
    (64, 128, 64, 4, 4), (64, 128, 128, 4, 4), (64, 256, 64, 4, 5),
    (128, 32, 128, 4, 5), (128, 64, 64, 4, 4), (128, 64, 128, 4, 4), (128, 64, 128, 8, 4),
    (128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 64, 4, 6), (128, 128, 128, 8, 3),
    (128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4),
]]  # fmt: skip
DECODE_CANDIDATES = [AttentionConfig(*fields) for fields in [
    (16, 2, 2, 4), (16, 4, 2, 2), (16, 4, 3, 2), (16, 4, 3, 4), (16, 4, 5, 2), (16, 8, 3, 2), (64, 4, 2, 2),
    (64, 4, 3, 2),
]]  # fmt: skip
PREFILL_CANDIDATES = [AttentionConfig(*fields) for fields in [
    (64, 4, 2, 2), (64, 4, 3, 2), (128, 8, 2, 1), (128, 8, 3, 1), (128, 8, 5, 1),
]]  # fmt: skip
# Each is a number of sequences, their context length, and the tokens that each computes.
DECODE_WORKLOADS = [(1, 256, 1), (32, 2048, 1), (512, 192, 1)]
PREFILL_WORKLOADS = [(32, 128, 128), (2, 2048, 2048)]
WEIGHT_BYTES = 512 << 20  # Timing rotates over copies of the weights, so that none stays in the L2 cache.
BLOCK_SIZE = 32


def tune_kernels(
    context: InterpreterContext, program: Program, dtype: str, max_num_tokens: int
) -> Iterator[str]:
    """Update the table for this GPU, and yield a line of text for each result."""
    with context.running():
        problems = dict.fromkeys(
            problem for problem, _ in list_gemms(context, program, dtype, max_num_tokens)
        )
        head = next(reversed(problems))
        for problem in problems:
            max_rows = min(max_num_tokens, layout.LOGIT_ROWS) if problem == head else max_num_tokens
            yield from _tune_gemm(context, problem, max_rows)
            context.free_bytes()
        yield from _tune_attention(
            context, next(op for op in program.ops if isinstance(op, Attention)), dtype
        )
    path = get_table_path(context.model)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (temporary_path := path.with_suffix(".tmp")).write_bytes(msgspec.json.encode(context.tuned_table))
        temporary_path.replace(path)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error}; set SAMEBITS_CACHE_DIR") from None
    yield f"Wrote {path}"


def measure_seconds(context: InterpreterContext, launch: Callable[[], None]) -> float:
    """The median time of a graph of `launch`, replayed back to back for at least a millisecond."""
    replay, times, num_replays = context.record(launch), [], 1
    for _ in range(4):
        context.fence()()
        start = time.perf_counter()
        for _ in range(num_replays):
            replay()
        context.fence()()
        times.append((time.perf_counter() - start) / num_replays)
        num_replays = math.ceil(0.001 / times[-1])
    return statistics.median(times[1:])


def _tune_gemm(context: InterpreterContext, problem: GemmProblem, max_rows: int) -> Iterator[str]:
    sizes = padded_sizes(max_rows)
    row_counts = [size for size in sizes if 16 <= size <= 1024 or size in (2048, 4096, sizes[-1])]
    num_copies = min(
        8, triton.cdiv(WEIGHT_BYTES, problem.out_features * problem.in_features * problem.dtype.itemsize)
    )
    harness, checked_rows = GemmHarness(context, problem, sizes[-1], num_copies), slice(min(sizes[-1], 259))
    context.tuned_table.gemm.pop(problem.key, None)
    defaults = {num_rows: select_gemm_config(context, problem, num_rows) for num_rows in row_counts}
    # float32 does not use tensor cores, and large tiles of it take minutes to compile.
    candidates = list(
        dict.fromkeys([*defaults.values(), *GEMM_CANDIDATES * (problem.dtype != torch.float32)])
    )
    with context.compile_in_parallel():
        for config in candidates:
            harness.launch(config, checked_rows)
    expected = harness.compute(candidates[0], checked_rows)
    valid = yield from _filter_bit_equal(candidates, partial(harness.compute, rows=checked_rows), expected)

    def launch_on_all_copies(config: GemmConfig, num_rows: int) -> None:
        for index in range(num_copies):
            harness.launch(config, slice(num_rows), index)

    tuned = {}
    for num_rows, default in defaults.items():
        times = {
            config: measure_seconds(context, partial(launch_on_all_copies, config, num_rows)) / num_copies
            for config in valid
            if config == default or min(num_rows // 8, 128) <= config.block_m <= 2 * num_rows
        }
        tuned[num_rows] = best = min(times, key=times.__getitem__)
        result = _format_result(best, [times[best]], [times.get(default, math.nan)])
        yield f"GEMM {problem.key}, {num_rows} rows: {result}"
    context.tuned_table.gemm[problem.key] = tuned


def _tune_attention(context: InterpreterContext, op: Attention, dtype: str) -> Iterator[str]:
    key, table = get_attention_key(op.heads, getattr(torch, dtype)), context.tuned_table.attention
    table.pop(key, None)
    best = select_attention_configs(context, op.heads, getattr(torch, dtype))
    for phase, candidates, workloads in (
        ("decode", DECODE_CANDIDATES, DECODE_WORKLOADS),
        ("prefill", PREFILL_CANDIDATES, PREFILL_WORKLOADS),
    ):
        default = getattr(best, phase)
        fitting = [
            config for config in candidates if config.block_m >= best.decode.block_m and dtype != "float32"
        ]
        max_rows = max(count * num_tokens for count, _, num_tokens in workloads)
        num_kv_tokens = max(count * (length + BLOCK_SIZE) for count, length, _ in workloads)
        harnesses = {}
        with context.compile_in_parallel():
            for config in dict.fromkeys([default, *fitting]):
                table[key] = replace(best, **{phase: config})
                harnesses[config] = AttentionHarness(context, op, dtype, BLOCK_SIZE, max_rows, num_kv_tokens)
                harnesses[config].launch(max_rows)
        steps = [_make_chunks(*workload) for workload in workloads]
        compute = partial(_compute_attention, harnesses, steps)
        valid = yield from _filter_bit_equal(list(harnesses), compute, compute(default))
        times = {
            config: [_time_attention(context, harnesses[config], chunks) for chunks in steps]
            for config in valid
        }
        fastest = min(times, key=lambda config: math.prod(times[config]))
        table[key] = best = replace(best, **{phase: fastest})
        yield f"Attention {key}, {phase}: {_format_result(fastest, times[fastest], times[default])}"


def _make_chunks(num_sequences: int, length: int, num_tokens: int) -> list[tuple[int, range]]:
    num_blocks = triton.cdiv(length, BLOCK_SIZE)
    return [(index * num_blocks, range(length - num_tokens, length)) for index in range(num_sequences)]


def _compute_attention(
    harnesses: dict[AttentionConfig, AttentionHarness],
    steps: list[list[tuple[int, range]]],
    config: AttentionConfig,
) -> torch.Tensor:
    harnesses[config].reset_kv_cache()
    return torch.cat([harnesses[config].compute(chunks) for chunks in steps])


def _time_attention(
    context: InterpreterContext, harness: AttentionHarness, chunks: list[tuple[int, range]]
) -> float:
    num_rows = harness.upload(chunks)
    harness.launch(num_rows)
    return measure_seconds(context, partial(harness.launch, num_rows, attention_only=True))


def _filter_bit_equal[Config](
    candidates: list[Config], compute: Callable[[Config], torch.Tensor], expected: torch.Tensor
) -> Generator[str, None, list[Config]]:
    """Return the candidates that fit the GPU and compute `expected`, and yield a line for each other one."""
    valid = []
    for config in candidates:
        try:
            if are_bit_equal(compute(config), expected):
                valid.append(config)
            else:
                yield f"Rejected {config}: it gives other bits"
        except TritonError as error:
            yield f"Rejected {config}: {str(error).partition('.')[0]}"
    return valid


def _format_result(config: msgspec.Struct, seconds: list[float], default_seconds: list[float]) -> str:
    tuned, default = (
        ", ".join(f"{value * 1e6:.1f}" for value in values) for values in (seconds, default_seconds)
    )
    return f"{tuned} µs (default {default}) with {msgspec.structs.astuple(config)}"
