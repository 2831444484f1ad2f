"""Cuts a program into stages of whole layers."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from samebits.backends.program import Attention, Head, Program, num_read
from samebits.errors import StartupError


class StageProgram(NamedTuple):
    program: Program
    slots: list[range]  # For each group of layers, the slots of a block that this stage has.


def partition(program: Program, num_stages: int, counts: list[int] | None) -> list[StageProgram]:
    """`counts` is the number of layers in each stage."""
    starts = _layer_starts(program)
    if num_stages > len(starts):
        raise StartupError(f"setting pipeline_parallel_size: the model has only {len(starts)} layers")
    if counts and sum(counts) != len(starts):
        raise StartupError(
            f"setting pp_partition: it adds up to {sum(counts)}, and there are {len(starts)} layers"
        )
    edges = [*starts, len(program.ops)]
    costs = [sum(map(num_read, program.ops[start:end])) for start, end in itertools.pairwise(edges)]
    cuts = [0, *itertools.accumulate(counts or _balance(costs, num_stages))]
    return [_stage(program, slice(edges[a], edges[b]), slice(a, b)) for a, b in itertools.pairwise(cuts)]


def _layer_starts(program: Program) -> list[int]:
    """A layer starts after the last change of the residual before its attention."""
    starts, settled = [], 0
    for index, op in enumerate(program.ops):
        if isinstance(op, Attention):
            starts.append(settled)
        elif not isinstance(op, Head) and op.out.role == "residual":
            settled = index + 1
    return [0, *starts[1:]]


def _balance(costs: list[int], num_stages: int) -> list[int]:
    """From the end, since the last layer's cost includes the head's, and may exceed a whole share."""
    counts, costs = [], costs[::-1]
    for left in range(num_stages, 0, -1):
        options = range(1, len(costs) - left + 2)
        counts.append(min((abs(sum(costs[:count]) - sum(costs) / left), count) for count in options)[1])
        costs = costs[counts[-1] :]
    return counts[::-1]


def _stage(program: Program, ops: slice, layers: slice) -> StageProgram:
    groups = program.kv_groups()
    places = groups.places[layers]
    own = [[slot for group, slot in places if group == index] for index in range(len(groups.windows))]
    slots = [range(used[0], used[-1] + 1) if used else range(0) for used in own]
    places = [(group, slot - slots[group].start) for group, slot in places]
    kv = groups._replace(places=places, num_slots=max(map(len, slots)))
    return StageProgram(replace(program, ops=program.ops[ops], stage_kv=kv), slots)
