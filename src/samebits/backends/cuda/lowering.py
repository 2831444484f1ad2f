"""Lowers a program to kernel launches. Each op becomes a function of the rows that it runs on."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.encoding import StepLimits, UploadedStep
from samebits.backends.cuda.gemm import (
    Epilogue,
    ExpertTiles,
    GemmProblem,
    describe_gemm,
    launch_gemm,
    select_gemm_config,
)
from samebits.backends.cuda.kernel_configs import (
    AttentionConfig,
    AttentionConfigs,
    GemmConfig,
    get_default_attention_configs,
    get_default_gemm_config,
    get_key_block_size,
)
from samebits.backends.cuda.kernels import attention, mixture, rows, sampling
from samebits.backends.cuda.layout import LOGIT_ROWS, PART_ROWS, STEP
from samebits.backends.cuda.memory import Memory, Stack
from samebits.backends.program import (
    Activation,
    Attention,
    Embed,
    GatedLinear,
    Head,
    Heads,
    Linear,
    Mixture,
    Norm,
    Op,
    Program,
)
from samebits.core.plan import Plan

type Launch = Callable[[slice], None]
COPY_LANES = 8192
WIDEST_WINDOW = 2**30


def get_attention_key(heads: Heads, dtype: torch.dtype) -> str:
    """The name of a shape of attention, in the tuned table and in messages."""
    return f"{heads.num_query}/{heads.num_kv} heads of {heads.size} {str(dtype).removeprefix('torch.')}"


def _pad_head_dim(heads: Heads) -> int:
    return max(next_power_of_2(heads.size), 16)


def select_attention_configs(
    context: InterpreterContext, heads: Heads, dtype: torch.dtype
) -> AttentionConfigs:
    default = get_default_attention_configs(dtype, heads.num_query // heads.num_kv, _pad_head_dim(heads))
    return context.tuned_table.attention.get(get_attention_key(heads, dtype), default)


def run_launches(launches: list[Launch], first_row: int, num_rows: int) -> None:
    for launch in launches:
        launch(slice(first_row, first_row + num_rows))


def _count(span: slice) -> int:
    return int(span.stop - span.start)


def _row_shape(width: int) -> dict[str, int]:
    """For kernels with a row in registers. The width alone sets it, and so the order of a sum."""
    lanes = next_power_of_2(width)
    return {"LANES": lanes, "num_warps": min(max(lanes // 512, 1), 16)}


class Lowering:
    """`body` is for all of a step's rows. `tail` starts after the last attention, and is for its reads."""

    def __init__(
        self, program: Program, context: InterpreterContext, memory: Memory, num_blocks: int, block_size: int
    ) -> None:
        self._context, self._memory, self._block_size = context, memory, block_size
        groups = program.kv_groups()
        self._kv_places = iter(groups.places)
        self.pool = memory.zeros(
            "pool", (num_blocks, groups.num_slots, groups.slot_values * block_size), memory.dtype
        )
        self.step = memory.zeros("step", (STEP.itemsize // 4,), torch.int32)
        self.residual = memory.value(program.residual)
        self.launched_gemms: dict[tuple[GemmProblem, GemmConfig], None] = {}
        heads = next(op.heads for op in program.ops if isinstance(op, Attention))
        self._attention_configs = configs = select_attention_configs(context, heads, memory.dtype)
        self._limits = StepLimits(
            program.vocab_size,
            *(
                config.block_m * heads.num_kv // heads.num_query
                for config in (configs.decode, configs.prefill)
            ),
            *(self._count_attention_programs(config, heads) for config in (configs.decode, configs.prefill)),
        )
        self.body: list[Launch] = [self._copy_blocks]
        self.tail: list[Launch] = []
        self.sampler: list[Launch] = []
        self._prepared: set[Hashable] = set()
        last = max(index for index, op in enumerate(program.ops) if isinstance(op, Attention))
        for index, op in enumerate(program.ops):
            in_tail = index > last and program.has_head
            launch = self._lower(op, "num_reads" if in_tail else "num_rows")
            (self.tail if in_tail else self.body).append(launch)

    def upload(
        self, plan: Plan, previous: UploadedStep | None = None, edited: np.ndarray | None = None
    ) -> UploadedStep:
        """Make `plan` the step that the launches run."""
        return UploadedStep(plan, self._context, self.step, self._limits, previous, edited)

    def run_all(self, num_rows: int) -> None:
        """Launch every kernel that the graphs for `num_rows` contain."""
        run_launches(self.body + (self.tail + self.sampler) * (num_rows <= LOGIT_ROWS), 0, num_rows)

    def _count_attention_programs(self, config: AttentionConfig, heads: Heads) -> int:
        return max(1, config.programs_per_sm * self._context.num_processors // heads.num_kv)

    def _lower(self, op: Op, live: str) -> Launch:
        match op:
            case Embed():
                return self._embed(op)
            case Norm():
                return self._norm(op)
            case Linear() | GatedLinear():
                return self._linear(op)
            case Mixture():
                return self._mixture(op, live)
            case Attention():
                return self._attention(op)
            case Head():
                return self._head(op)

    def _per_row(self, kernel: Any, *arguments: Any, **options: Any) -> Launch:
        return lambda span: self._context.launch(kernel, (_count(span),), *arguments, **options)

    def _copy_blocks(self, span: slice) -> None:
        stride = self.pool.stride(0)
        self._context.launch(
            rows.copy_blocks, (cdiv(stride, COPY_LANES),), self.step, self.pool, stride, COPY_LANES
        )

    def _embed(self, op: Embed) -> Launch:
        table, out = self._memory.weights(((op.table,),)), self._memory.value(op.out)
        tables = (table, self._memory.weight(op.positions), table.stride(0))
        return self._per_row(
            rows.embed,
            self.step,
            *tables,
            out,
            out.stride(0),
            op.scale,
            op.out.width,
            **_row_shape(op.out.width),
        )

    def _norm(self, op: Norm) -> Launch:
        memory, gains = self._memory, op.gains
        x, out = memory.value(op.x), memory.value(op.out)
        how = (memory.weight(gains.weight), memory.weight(gains.bias), gains.eps, gains.offset, op.centered)
        rest = (x.stride(0), *how, op.out.role == "residual", op.x.width)
        return lambda span: self._per_row(rows.norm, x[span], out[span], *rest, **_row_shape(op.x.width))(
            span
        )

    def _linear(self, op: Linear | GatedLinear) -> Launch:
        gated = isinstance(op, GatedLinear)

        def stack(tensors: list[Any]) -> Stack:
            return (tuple(tensors),) if gated else tuple((tensor,) for tensor in tensors)

        memory, biases = self._memory, [projection.bias for projection in op.projections]
        weights = memory.weights(stack([projection.weight for projection in op.projections]))
        bias = memory.weights(stack(biases)) if any(biases) else None
        x, out = memory.value(op.x), memory.value(op.out)
        epilogue = Epilogue(op.activation, gated, op.out.role == "residual")
        return lambda span: self._multiply(x[span], weights, out[span], epilogue, bias)

    def _multiply(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        epilogue: Epilogue,
        bias: torch.Tensor | None = None,
        experts: tuple[GemmConfig, ExpertTiles] | None = None,
    ) -> None:
        problem = describe_gemm(x, out, epilogue)
        config, expert_tiles = experts or (select_gemm_config(self._context, problem, len(x)), None)
        self.launched_gemms[problem, config] = None
        launch_gemm(self._context, config, x, weights, out, epilogue, bias, expert_tiles)

    def _mixture(self, op: Mixture, live: str) -> Launch:
        memory, launch, active, num_experts = (
            self._memory,
            self._context.launch,
            op.num_active,
            len(op.experts),
        )
        router = memory.weights(((op.router,),))
        ups = memory.weights(tuple((expert.gate, expert.up) for expert in op.experts))
        downs = memory.weights(tuple((expert.down,) for expert in op.experts))
        x, residual, most = memory.value(op.x), memory.value(op.out), memory.max_rows * active
        logits = memory.rows("router", memory.max_rows, num_experts, torch.float32)
        choices, places, sorted_rows = memory.zeros("pairs", (3, most), torch.int32)
        tiles, counts = (
            memory.zeros("tiles", (most, 3), torch.int32),
            memory.zeros("counts", (num_experts,), torch.int32),
        )
        shares = memory.zeros("shares", (most,), torch.float32)
        inputs = memory.rows("expert inputs", most, op.x.width, memory.dtype)
        activated = memory.rows("expert activations", most, downs.shape[1], memory.dtype)
        outputs = memory.rows("expert outputs", most, op.out.width, torch.float32)
        shape = _row_shape(x.stride(0))

        def run(span: slice) -> None:
            num_rows, num_pairs = _count(span), _count(span) * active
            used = min(num_experts, num_pairs)
            gpu = (self._context.capability, self._context.num_processors)
            config = get_default_gemm_config(*gpu, x.dtype, num_pairs // used, active * op.out.width)
            experts = (config, ExpertTiles(min(num_pairs, num_pairs // config.block_m + used), tiles))
            self._multiply(x[span], router, logits[:num_rows], Epilogue())
            routing = (logits, logits.stride(0), choices, shares, live, num_experts, active, op.renormalize)
            launch(mixture.route, (num_rows,), self.step, span.start, *routing, num_warps=1)
            launch(mixture.count_pairs, (num_experts,), choices, num_pairs, places, counts, 2048)
            order = (choices, places, sorted_rows, counts, tiles, config.block_m, num_experts, active)
            launch(mixture.gather_pairs, (num_pairs,), x[span], inputs, x.stride(0), *order, **shape)
            self._multiply(inputs[:num_pairs], ups, activated, Epilogue(Activation.SILU, True), None, experts)
            self._multiply(activated[:num_pairs], downs, outputs, Epilogue(), None, experts)
            sums = (outputs, residual[span], residual.stride(0), sorted_rows, shares, active)
            launch(mixture.add_pairs, (num_rows,), *sums, **shape)

        return run

    def _attention(self, op: Attention) -> Launch:
        memory, context, heads = self._memory, self._context, op.heads
        group, slot = next(self._kv_places)
        qkv, out, pool = memory.value(op.qkv), memory.value(op.out), self.pool[:, slot]
        queries = memory.rows("queries", memory.max_rows, op.out.width, memory.dtype)
        lanes, window = _pad_head_dim(heads), min(op.window, WIDEST_WINDOW)
        parts = memory.zeros("parts", (PART_ROWS, heads.num_query, lanes + 4), torch.float32)
        sizes = (heads.num_query // heads.num_kv, heads.size, self._block_size)
        angles, slots = self._angles(op.frequencies), self._slots(group)
        query_norm, key_norm = op.norms or (None, None)
        gains = [memory.weight(norm.weight if norm else None) for norm in (query_norm, key_norm)]
        norms = (*gains, *((query_norm.eps, query_norm.offset) if query_norm else (0.0, 0.0)))
        configs, key_block_size = self._attention_configs, get_key_block_size(memory.dtype, lanes)

        def run(span: slice) -> None:
            num_rows, kv = _count(span), (pool, pool.stride(0))
            sources = (qkv, qkv.stride(0), angles, angles.stride(0), slots, queries, queries.stride(0))
            context.launch(
                attention.store_kv, (num_rows, heads.num_kv), *sources, *kv, *norms, *sizes, num_warps=1
            )
            ends, how = (queries, out, out.stride(0), parts), (group, op.scale * math.log2(math.e), window)
            for is_prefill in (False, True)[: 1 + (num_rows > self._limits.max_decode_tokens)]:
                config = configs.prefill if is_prefill else configs.decode
                context.launch(
                    attention.attend,
                    # Programs stride over the tasks, whose number a graph does not know.
                    (heads.num_kv, self._count_attention_programs(config, heads)),
                    *(self.step, *ends, *kv, *how, *sizes, config.block_m, lanes, key_block_size, is_prefill),
                    num_warps=config.num_warps,
                    num_stages=config.num_stages,
                )
            merging = (window, heads.num_query, heads.size, 8, lanes)
            context.launch(
                attention.merge_parts, (num_rows, cdiv(heads.num_query, 8)), self.step, *ends[1:], *merging
            )

        return run

    def _prepare(self, key: Hashable, launch: Launch) -> None:
        """What several layers share is made once a step."""
        if key not in self._prepared:
            self._prepared.add(key)
            self.body.append(launch)

    def _slots(self, group: int) -> torch.Tensor:
        slots = self._memory.zeros(("slots", group), (self._memory.max_rows,), torch.int32)
        self._prepare(
            group, self._per_row(rows.find_slots, self.step, slots, group, self._block_size, num_warps=1)
        )
        return slots

    def _angles(self, frequencies: tuple[float, ...]) -> torch.Tensor:
        memory, half = self._memory, len(frequencies)
        values = memory.constant(frequencies)
        angles = memory.rows(frequencies, memory.max_rows, 2 * half, torch.float32)
        arguments = (self.step, values, angles, angles.stride(0), half)
        self._prepare(frequencies, self._per_row(rows.find_angles, *arguments, **_row_shape(half)))
        return angles

    def _head(self, op: Head) -> Launch:
        memory, size, height = self._memory, op.table.shape[0], min(LOGIT_ROWS, self._memory.max_rows)
        x, table = memory.value(op.x), memory.weights(((op.table,),))
        self.logits, adjusted = memory.rows("logits", 2 * height, size, torch.float32).split(height)
        counts, stride = memory.rows("token counts", height, size, torch.int32), adjusted.stride(0)
        shape = {"SIZE": size, **_row_shape(min(size, 8192))}

        def sample(span: slice) -> None:
            first = (self.step, span.start, self.logits)
            self._per_row(sampling.adjust_logits, *first, adjusted, counts, stride, **shape)(span)
            self._per_row(sampling.pick_token, *first, height * stride, stride, **shape)(span)

        self.sampler.append(sample)
        return lambda span: self._multiply(x[span], table, self.logits[: _count(span)], Epilogue())
