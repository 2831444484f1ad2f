"""A program's weights, packed once for the tile and laid out in the order in which they stream."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits.backends.cpu.layout import PANEL
from samebits.backends.cpu.library import Library
from samebits.backends.cpu.memory import reserve
from samebits.backends.cpu.panels import Form, Panels
from samebits.backends.program import (
    Attention,
    Embed,
    Gains,
    GatedLinear,
    Head,
    Linear,
    Mixture,
    Norm,
    Op,
    Program,
    Projection,
    Weight,
)
from samebits.backends.records import round_up
from samebits.backends.tensors import convert

type _Filler = Callable[[int, np.ndarray], None]


class Matrix(NamedTuple):
    """Projections that run as one product. A gated pair shares each panel, half and half."""

    projections: tuple[Projection, ...]
    gated: bool = False
    is_int8: bool = False

    @property
    def num_outputs(self) -> int:
        return sum(projection.weight.shape[0] for projection in self.projections)

    def columns(self, index: int) -> np.ndarray:
        """Where the outputs of one projection go."""
        outputs = np.arange(self.projections[index].weight.shape[0])
        if self.gated:
            return outputs + (outputs // (PANEL // 2) + index) * (PANEL // 2)
        return outputs + sum(projection.weight.shape[0] for projection in self.projections[:index])


def matrices_of(op: Op, is_int8: bool) -> list[Matrix]:
    """In the order in which they stream. Embeddings and routers are never quantized."""
    match op:
        case Embed():
            return [_plain(table) for table in (op.table, op.positions) if table]
        case Head():
            return [_plain(op.table, is_int8)]
        case Linear() | GatedLinear():
            return [Matrix(op.projections, isinstance(op, GatedLinear), is_int8)]
        case Mixture():
            gated = [
                Matrix((Projection(each.gate), Projection(each.up)), True, is_int8) for each in op.experts
            ]
            return [_plain(op.router), *gated, *(_plain(each.down, is_int8) for each in op.experts)]
    return []


def _plain(weight: Weight, is_int8: bool = False) -> Matrix:
    return Matrix((Projection(weight),), is_int8=is_int8)


def gains_of(op: Op) -> tuple[Gains, ...]:
    if isinstance(op, Attention):
        return op.norms or ()
    return (op.gains,) if isinstance(op, Norm) else ()


class PackedWeights:
    def __init__(self, program: Program, dtype: str, is_int8: bool, library: Library) -> None:
        self.is_int8 = is_int8
        # Keyed by content, so that a tied head is the embedding's own table.
        forms = {
            matrix: Form.of(matrix.projections[0].weight.shape[1], dtype, matrix.is_int8)
            for op in program.ops
            for matrix in matrices_of(op, is_int8)
        }
        norms = dict.fromkeys(gains for op in program.ops for gains in gains_of(op))
        shapes: list[tuple[int, ...]] = [
            (round_up(matrix.num_outputs, PANEL) // PANEL, form.num_words, PANEL)
            for matrix, form in forms.items()
        ]
        shapes += [(shape[0] * PANEL,) for shape in shapes]
        shapes += [(2, round_up(gains.weight.shape[0], PANEL)) for gains in norms]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        self.words = reserve(4 * int(ends[-1]), "the weights").view(np.uint32)
        parts = map(np.reshape, np.split(self.words, ends[:-1]), shapes, strict=True)
        panels = [next(parts) for _ in forms]
        self.matrices = {
            matrix: Panels(form, own, next(parts).view(np.float32), library)
            for (matrix, form), own in zip(forms.items(), panels, strict=True)
        }
        self.norms = {gains: next(parts).view(np.float32) for gains in norms}  # The gains, then the bias.
        self._fillers: defaultdict[Weight, list[_Filler]] = defaultdict(list)
        for weight, filler in self._list_fillers():
            self._fillers[weight].append(filler)

    def put(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        for filler in self._fillers[weight]:
            filler(start, rows)

    def squeeze(self, num_threads: int) -> None:
        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(Panels.squeeze, self.matrices.values()))

    def copy_from(self, other: PackedWeights) -> None:
        for matrix, panels in self.matrices.items():
            panels.copy_from(other.matrices[matrix])
        for gains, rows in self.norms.items():
            rows[:] = other.norms[gains]

    def _list_fillers(self) -> Iterator[tuple[Weight, _Filler]]:
        for matrix, panels in self.matrices.items():
            for index, projection in enumerate(matrix.projections):
                yield projection.weight, partial(panels.put, matrix.columns(index))
                if projection.bias:
                    yield projection.bias, partial(_fill_vector, panels.bias, matrix.columns(index), 0)
        for gains, rows in self.norms.items():
            for weight, row, offset in zip((gains.weight, gains.bias), rows, (gains.offset, 0), strict=True):
                if weight:
                    yield weight, partial(_fill_vector, row, np.arange(*weight.shape), offset)


def _fill_vector(target: np.ndarray, columns: np.ndarray, offset: float, _: int, values: np.ndarray) -> None:
    target[columns] = convert(values, "float32") + np.float32(offset)
