"""One step's data on its way to the GPU, and its outcomes on their way back."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.layout import PART_ROWS, SPAN, STEP
from samebits.backends.encoding import EncodedPlan
from samebits.backends.records import ITEM, PICK, packer, round_up
from samebits.core.plan import Plan, Token

_STEP = packer(STEP)


class StepLimits(NamedTuple):
    vocab_size: int
    max_decode_tokens: int  # An item of at most this many tokens runs on attention's decode tile.
    max_prefill_tokens: int  # Longer chunks are divided into several items.
    num_decode_programs: int  # The attention tasks that run at once for each KV head.
    num_prefill_programs: int


def _ramps(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths, each element's run and its place in it."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


def divide_attention(items: np.ndarray, limits: StepLimits) -> tuple[np.ndarray, np.ndarray, int]:
    """The ROW and TASK records of a step, and the number of decode tasks, which come first.

    An item that would keep its program busy for longer than the others is split into a task for each span.
    """
    first_row, count, position, tokens, tables = (items[name] for name in ITEM.names or ())
    num_spans, is_prefill = (position + count - 1) // SPAN + 1, count > limits.max_decode_tokens
    order = np.lexsort((-num_spans, is_prefill))  # Long tasks go first, so that short ones fill the end.
    spans_per_program = np.where(
        is_prefill,
        num_spans[is_prefill].sum() / limits.num_prefill_programs,
        num_spans[~is_prefill].sum() / limits.num_decode_programs,
    )
    sizes = (num_spans * count * (num_spans > np.maximum(1, spans_per_program)))[order]
    sizes *= sizes <= PART_ROWS
    ends, part = np.cumsum(sizes), np.empty_like(count)
    part[order] = np.where((sizes > 0) & (ends <= PART_ROWS), ends - sizes, -1)
    is_split = part >= 0

    item, token = _ramps(count)
    own_part = part[item] + token * is_split[item]
    rows = (position[item] + token, tokens[item] + token, tables[item], own_part, count[item])
    place, span = _ramps(np.where(is_split, num_spans, 1)[order])
    item = order[place]
    spans = (span, np.where(is_split[item], span + 1, num_spans[item]), part[item] + span * count[item])
    tasks = (first_row[item], count[item], position[item], tables[item], *spans)
    return (
        np.stack(rows, 1, dtype=np.int32),
        np.stack(tasks, 1, dtype=np.int32),
        int((~is_prefill[item]).sum()),
    )


def _offsets(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(round_up(size, 16) for size in sizes)]


class UploadedStep:
    """One copy takes all inputs up, and one brings all outcomes down. Neither makes the host wait."""

    def __init__(
        self,
        step: Plan,
        context: InterpreterContext,
        record: torch.Tensor,
        limits: StepLimits,
        previous: UploadedStep | None,
        edited: np.ndarray | None = None,
    ) -> None:
        """`record` is where the kernels look for the step's STEP record."""
        self.plan = plan = EncodedPlan(step, limits.max_prefill_tokens)
        self._context, self._vocab_size = context, limits.vocab_size
        rows, tasks, num_decode_tasks = divide_attention(np.frombuffer(plan.items, ITEM), limits)
        parts: list[Any] = [
            bytes(_STEP.size),
            rows.data,
            tasks.data,
            plan.reads,
            plan.ints,
            b"" if edited is None else edited.data,
        ]
        inputs = [np.frombuffer(part, np.uint8) for part in parts]
        starts, top_bytes = _offsets([len(part) for part in inputs]), 4 * plan.num_reads * plan.top_width
        self._sizes = [
            plan.num_reads * PICK.itemsize,
            top_bytes,
            top_bytes,
            4 * plan.num_kept * limits.vocab_size,
        ]
        self._starts = _offsets(self._sizes)
        # The picks' zeros stand for whatever a read does not report.
        self._outputs = torch.zeros(self._starts[-1], dtype=torch.uint8, device=context.device)
        self._inputs = torch.empty(starts[-1], dtype=torch.uint8, device=context.device)
        self._previous_picks = previous._outputs if previous else self._outputs

        addresses = [self._inputs.data_ptr() + start for start in starts]
        fields = _STEP.pack(
            *(plan.num_rows, plan.num_reads, num_decode_tasks, len(tasks), plan.num_copies, plan.top_width),
            *addresses[1:5],
            *(self._outputs.data_ptr() + start for start in self._starts[:-1]),
            *(self._previous_picks.data_ptr(), 0 if edited is None else addresses[5]),
        )
        staged = context.host_buffer(starts[-1])
        view = staged.numpy()
        for start, part in zip(starts, [np.frombuffer(fields, np.uint8), *inputs[1:]], strict=False):
            view[start : start + len(part)] = part
        self._inputs.copy_(staged, non_blocking=True)
        record.copy_(staged[: _STEP.size].view(torch.int32), non_blocking=True)

    def download(self) -> Callable[[], list[Token]]:
        """Queue the copy, and return what waits for it."""
        host = self._context.host_buffer(len(self._outputs)).copy_(self._outputs, non_blocking=True)
        wait = self._context.fence()

        def outcomes() -> list[Token]:
            wait()
            whole = host.numpy()
            picks, ids, logprobs, kept = (
                whole[start : start + size] for start, size in zip(self._starts, self._sizes, strict=False)
            )
            tops = ids.view(np.int32).tolist(), logprobs.view(np.float32).tolist()
            return self.plan.outcomes(picks, *tops, kept.view(np.float32).reshape(-1, self._vocab_size))

        return outcomes
