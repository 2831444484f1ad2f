"""Checks at start-up what batch invariance assumes of the user's GPU and of Triton's compiler."""

import contextlib
import logging
from array import array
from pathlib import Path

import msgspec
import numpy as np
import torch
import triton

from samebits.backends.canonical_graph import serialize_graph
from samebits.backends.cpu.device import Cpu
from samebits.backends.cuda import layout
from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.gemm import GemmProblem
from samebits.backends.cuda.harness import AttentionHarness, GemmHarness, are_bit_equal, list_gemms
from samebits.backends.cuda.kernel_configs import GemmConfig
from samebits.backends.cuda.lowering import get_attention_key
from samebits.backends.cuda.runner import CudaRunner
from samebits.backends.device import StageRunner
from samebits.backends.program import Attention, Gains, Heads, Program, Projection, Weight
from samebits.backends.tensors import convert
from samebits.core.geometry import Geometry
from samebits.core.plan import Chunk, Plan, Read, Sampling, Weights
from samebits.errors import StartupError
from samebits.identity import digest_of
from samebits.machine import cache_folder

logger = logging.getLogger(__name__)

MAX_CHECKED_FEATURES = 8192  # Output features are independent, so a part of a wide matrix suffices.
CPU_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03}  # Of the logits' relative error.


def ensure_self_test_passed(
    context: InterpreterContext, program: Program, dtype: str, max_num_tokens: int, block_size: int
) -> None:
    """Run the self-test, unless it has passed with this GPU model, software, graph and tuned table."""
    sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    software = [
        context.model,
        triton.__version__,
        torch.__version__,
        sources,
        msgspec.to_builtins(context.tuned_table),
    ]
    graph = serialize_graph(program.ops)
    marker = (
        cache_folder() / f"cuda-self-test-{digest_of([software, graph, dtype, max_num_tokens, block_size])}"
    )
    if marker.is_file():
        return
    logger.info("Running the self-test of the kernels on the %s; later starts skip it", context.model)
    with context.running():
        check_gemms(context, list_gemms(context, program, dtype, max_num_tokens))
        check_attention(
            context, next(op for op in program.ops if isinstance(op, Attention)), dtype, block_size
        )
    check_small_model(context, dtype)
    context.free_bytes()
    with contextlib.suppress(OSError):  # Without a writable cache, every start runs the self-test.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _raise_failure(context: InterpreterContext, kernel_name: str, cause: str) -> None:
    raise StartupError(f"the self-test failed on the {context.model}, in the kernel {kernel_name}: {cause}")


def check_gemms(context: InterpreterContext, gemms: list[tuple[GemmProblem, GemmConfig]]) -> None:
    """All configurations of a problem must give a row the same bits, at any offset in a tile."""
    configs_by_problem: dict[GemmProblem, list[GemmConfig]] = {}
    for problem, config in gemms:
        configs_by_problem.setdefault(problem, []).append(config)
    num_rows = 2 * max(config.block_m for _, config in gemms) + 3
    harnesses = {
        problem: GemmHarness(
            context, problem._replace(out_features=min(problem.out_features, MAX_CHECKED_FEATURES)), num_rows
        )
        for problem in configs_by_problem
    }
    with context.compile_in_parallel():
        for problem, config in gemms:
            harnesses[problem].launch(config, slice(None))
    for problem, configs in configs_by_problem.items():
        expected = harnesses[problem].compute(configs[0], slice(None))
        for config in configs:
            if not are_bit_equal(harnesses[problem].compute(config, slice(1, None)), expected[1:]):
                _raise_failure(
                    context, "linear", f"for {problem.key}, {config} gives other bits than {configs[0]}"
                )


def check_attention(context: InterpreterContext, op: Attention, dtype: str, block_size: int) -> None:
    """A token must get the same bits in a long chunk, in a short one and alone, across KV splits."""
    length = 2 * layout.SPAN + 9
    harness = AttentionHarness(context, op, dtype, block_size, length, length)
    with context.compile_in_parallel():
        harness.launch(length)
    expected = harness.compute([(0, range(length))])
    for positions in (
        range(3, 4),
        range(layout.SPAN, layout.SPAN + 1),
        range(length - 1, length),
        range(length - 18, length),
    ):
        if not are_bit_equal(harness.compute([(0, positions)]), expected[positions.start : positions.stop]):
            shape = get_attention_key(op.heads, getattr(torch, dtype))
            cause = f"for {shape}, the positions in {positions} get other bits than in a chunk of {length}"
            _raise_failure(context, "attend", cause)


def build_small_model() -> Program:
    def make_projection(name: str, out_features: int = 128) -> Projection:
        return Projection(Weight(name, (out_features, 128)))

    program, norm = Program(256, 64), Gains(Weight("norm", (128,)), 1e-5)
    residual = program.embed(Weight("embedding", (256, 128)))
    qkv = program.linear(program.norm(residual, norm), make_projection("qkv", 256))
    attended = program.attention(qkv, Heads(2, 1, 64), tuple(0.75**index for index in range(32)), 0.125, None)
    residual = program.add_linear(residual, attended, make_projection("output"))
    activated = program.gated_linear(
        program.norm(residual, norm), make_projection("gate"), make_projection("up")
    )
    residual = program.add_linear(residual, activated, make_projection("down"))
    program.head(program.norm(residual, norm), Weight("head", (256, 128)))
    return program


def compute_logits(runner: StageRunner, program: Program, dtype: str) -> np.ndarray:
    """Load random weights, prefill 7 tokens, and decode one that the runner feeds back. Closes the runner."""
    with contextlib.closing(runner):
        generator = np.random.default_rng(0)
        for weight in program.weights():
            values = generator.normal(len(weight.shape) == 1, 0.1, weight.shape)
            runner.stage(weight, 0, convert(values.astype(np.float32), dtype))
        runner.seal()
        runner.commit()
        sampling = Sampling(bias_tokens=array("i", [200]), bias_values=array("f", [100]))
        for start, tokens in ((0, range(7)), (7, [-1])):
            read = Read(sampling, start + len(tokens), keeps_logits=True)
            runner.launch(Plan(start, Weights(), [], [Chunk(start, array("i", tokens), [[0]], [read])]))
        return np.stack([runner.collect()[0].logits for _ in range(2)])


def check_small_model(context: InterpreterContext, dtype: str) -> None:
    """Graph replay must equal eager launches, and both must be close to the CPU back end."""
    program, geometry = build_small_model(), Geometry(1, 16)
    replayed, eager = (
        compute_logits(CudaRunner(program, geometry, dtype, 8, context, use_graphs), program, dtype)
        for use_graphs in (True, False)
    )
    kernel_names = "embed, norm, linear, store_kv or attend"
    if replayed.tobytes() != eager.tobytes():
        _raise_failure(context, kernel_names, "a CUDA graph gives other bits than eager launches")
    expected = compute_logits(Cpu(dtype, 8, 1, 1, False).open(program, geometry), program, dtype)
    error = np.linalg.norm(replayed - expected) / np.linalg.norm(expected)
    if not error < CPU_TOLERANCES[dtype]:
        _raise_failure(
            context,
            kernel_names,
            f"a small model's logits differ from the CPU's by {error:.2g} of their norm",
        )
