"""Runs one kernel on random inputs, for the self-test and the tuner."""

from array import array
from dataclasses import replace

import torch

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.gemm import GemmProblem, launch_gemm
from samebits.backends.cuda.kernel_configs import GemmConfig
from samebits.backends.cuda.lowering import Lowering, run_launches
from samebits.backends.cuda.memory import Memory
from samebits.backends.cuda.runner import padded_sizes
from samebits.backends.program import Attention, Program, Weight
from samebits.core.geometry import NO_WINDOW
from samebits.core.plan import Chunk, Plan, Weights

NUM_TOKEN_IDS = 251


def fill_random(tensor: torch.Tensor, seed: int, std: float = 1.0) -> torch.Tensor:
    """Uses a private generator, so a trainer in this process keeps its random state."""
    return tensor.normal_(0, std, generator=torch.Generator(tensor.device).manual_seed(seed))


def are_bit_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Finite values only: NaN marks an element that no kernel wrote."""
    same_bytes = torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
    return same_bytes and bool(actual.isfinite().all())


def list_gemms(
    context: InterpreterContext, program: Program, dtype: str, max_num_tokens: int
) -> list[tuple[GemmProblem, GemmConfig]]:
    """Every pair of a problem and a configuration that a runner of `program` launches. Allocates nothing."""
    sizes = padded_sizes(max_num_tokens)
    lowering = Lowering(program, _NullContext(context), Memory(torch.device("meta"), dtype, sizes[-1]), 0, 16)
    for size in sizes:
        lowering.run_all(size)
    return list(lowering.launched_gemms)


class _NullContext(InterpreterContext):
    """Selects the configurations of another GPU, and launches nothing."""

    def __init__(self, context: InterpreterContext) -> None:
        self.capability, self.num_processors = context.capability, context.num_processors
        self.tuned_table = context.tuned_table

    def launch(self, *arguments: object, **options: object) -> None:
        pass


class GemmHarness:
    def __init__(
        self, context: InterpreterContext, problem: GemmProblem, max_rows: int, num_weight_copies: int = 1
    ) -> None:
        self._context, self._epilogue = context, problem.epilogue
        memory = Memory(context.device, str(problem.dtype).removeprefix("torch."), max_rows)
        self._x = fill_random(memory.rows("x", max_rows, problem.in_features, problem.dtype), 0)
        shape, std = (problem.out_features, problem.in_features), problem.in_features**-0.5
        self.weight_copies = [
            fill_random(memory.rows(index, *shape, problem.dtype), 1, std)
            for index in range(num_weight_copies)
        ]
        self._out = memory.rows("out", max_rows, shape[0] // (1 + problem.epilogue.gated), problem.out_dtype)

    def launch(self, config: GemmConfig, rows: slice, copy_index: int = 0) -> None:
        weights = self.weight_copies[copy_index]
        launch_gemm(self._context, config, self._x[rows], weights, self._out[rows], self._epilogue)

    def compute(self, config: GemmConfig, rows: slice) -> torch.Tensor:
        self._out.fill_(1 if self._epilogue.adds else torch.nan)
        self.launch(config, rows)
        return self._out[rows].clone()


class AttentionHarness:
    """One attention op, whose input is a random embedding of the tokens. Uses the tuned configurations."""

    def __init__(
        self,
        context: InterpreterContext,
        op: Attention,
        dtype: str,
        block_size: int,
        max_rows: int,
        num_kv_tokens: int,
    ) -> None:
        program, table = Program(NUM_TOKEN_IDS, num_kv_tokens), Weight("qkv", (NUM_TOKEN_IDS, op.qkv.width))
        qkv = program.embed(table)
        program.ops.append(replace(op, qkv=qkv, norms=None, window=NO_WINDOW))
        memory, self._block_size = Memory(context.device, dtype, max_rows), block_size
        self._lowering = Lowering(program, context, memory, -(-num_kv_tokens // block_size), block_size)
        fill_random(memory.weights(((table,),)), 0)
        self._out = memory.value(op.out)
        self.reset_kv_cache()

    def reset_kv_cache(self) -> None:
        fill_random(self._lowering.pool, 1)

    def upload(self, chunks: list[tuple[int, range]]) -> int:
        """Each chunk is its sequence's first block and its positions. Returns the number of rows."""
        plan = Plan(0, Weights())
        for first_block, positions in chunks:
            tokens = array("i", [position % NUM_TOKEN_IDS for position in positions])
            block_table = list(range(first_block, first_block + positions[-1] // self._block_size + 1))
            plan.chunks.append(Chunk(positions.start, tokens, [block_table], []))
        self._step = self._lowering.upload(plan)  # The kernels read its buffers.
        return self._step.plan.num_rows

    def launch(self, num_rows: int, attention_only: bool = False) -> None:
        run_launches(self._lowering.body[-1 if attention_only else 0 :], 0, num_rows)

    def compute(self, chunks: list[tuple[int, range]]) -> torch.Tensor:
        num_rows = self.upload(chunks)
        self._out.fill_(torch.nan)
        self.launch(num_rows)
        return self._out[:num_rows].clone()
