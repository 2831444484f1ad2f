"""Lowers a program to the table of ops that the kernels walk, and owns their buffers."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from samebits.backends.cpu import layout
from samebits.backends.cpu.layout import LOGIT_ROWS, PANEL, PART_ROWS, TILE_ROWS, WORD_BYTES, Finish, Kind
from samebits.backends.cpu.memory import reserve
from samebits.backends.cpu.weights import Matrix, PackedWeights, gains_of, matrices_of
from samebits.backends.program import (
    Activation,
    Attention,
    Embed,
    GatedLinear,
    Head,
    Linear,
    Mixture,
    Norm,
    Op,
    Program,
    Value,
)
from samebits.backends.records import round_up
from samebits.backends.tensors import slot_bytes

_FINISHES = {"residual": Finish.ADD, "activated": Finish.ACTIVATE}


class _PerChoice(NamedTuple):
    """A value with a row for each of a token's experts."""

    value: Value
    num_active: int


type _Rows = Value | _PerChoice


class OpTable:
    def __init__(
        self, program: Program, weights: PackedWeights, dtype: str, max_rows: int, block_size: int
    ) -> None:
        self.weights, self._max_rows = weights, max_rows
        groups = program.kv_groups()
        self._kv_places = iter(groups.places)
        self.slot_bytes = slot_bytes(groups, block_size, dtype)
        self._buffers: dict[object, np.ndarray] = {}
        self._constants: list[np.ndarray] = []
        self._rows: list[dict[str, Any]] = [{"kind": Kind.COPY}]
        self.block_bytes = groups.num_slots * self.slot_bytes
        self.scratch_bytes = 0
        self._vocab_size = program.vocab_size
        for op in program.ops:
            self._lower(op)
        self.records = self._link(program.has_head)
        stride, width = _stride(program.residual), program.residual.width
        residual = self._buffers[program.residual].view(np.float32)
        self.residual = residual[: max_rows * stride].reshape(-1, stride)[:, :width]

    @property
    def max_phases(self) -> int:
        """Of one step. Its last two ops run once for each slice of logits."""
        return len(self.records) + 2 * (self._max_rows // LOGIT_ROWS)

    def pick_only(self, logits: np.ndarray) -> np.ndarray:
        """A table that does nothing but draw from these logits."""
        records = self.records[[0, -1]]
        records["source"][-1] = logits.ctypes.data
        return records

    def _link(self, has_head: bool) -> np.ndarray:
        records = np.array(
            [tuple(row.get(name, 0) for name in layout.OP.names or ()) for row in self._rows],
            layout.OP,
        )
        # Past the last KV write, a row matters only if its logits do.
        records["reads_only"][np.flatnonzero(records["kind"] == Kind.STORE_KV)[-1] + 1 :] = has_head
        records["upcoming"] = records.ctypes.data + _upcoming(records["kind"]) * records.itemsize
        _share_out_kv(records)
        return records

    def _lower(self, op: Op) -> None:
        match op:
            case Embed():
                table, *positions = map(self._matrix, self._matrices(op))
                fields = {"scale": op.scale, "positions": positions[0]["weights"] if positions else 0}
                self._add(Kind.EMBED, **table, **self._target(op.out), **fields)
            case Norm():
                finish = _FINISHES.get(op.out.role, Finish.STORE)
                self._add(Kind.NORM, **self._ends(op.x, op.out), norms=self._norms(op), finish=finish)
            case Linear() | GatedLinear():
                (matrix,) = self._matrices(op)
                finish = Finish.GATE if matrix.gated else _FINISHES.get(op.out.role, Finish.STORE)
                fields = self._operands(op.x, matrix) | self._target(op.out)
                self._add(Kind.LINEAR, **fields, finish=finish, activation=op.activation)
            case Mixture():
                self._lower_mixture(op)
            case Attention():
                self._lower_attention(op)
            case Head():
                self._lower_head(op)

    def _lower_head(self, op: Head) -> None:
        (matrix,), stride = self._matrices(op), round_up(self._vocab_size, PANEL)
        logits = self._buffer("logits", LOGIT_ROWS * stride)
        self._add(Kind.LINEAR, **self._operands(op.x, matrix), target=logits, target_stride=stride)
        self._add(Kind.PICK, source=logits, source_stride=stride, width=self._vocab_size)

    def _lower_mixture(self, op: Mixture) -> None:
        router, *matrices = self._matrices(op)
        count, routing = len(op.experts), self._routing(op)
        scores = Value("projected", count)
        inputs, activated, results = (
            _PerChoice(value, op.num_active)
            for value in (
                op.x,
                Value("activated", op.experts[0].up.shape[0]),
                Value("projected", op.out.width),
            )
        )
        self._add(Kind.LINEAR, **self._operands(op.x, router), **self._target(scores))
        self._add(Kind.CHOOSE, **self._source(scores), routing=routing)
        self._add(Kind.SORT_CHOICES, routing=routing)
        self._add(Kind.DISPATCH, **self._ends(op.x, inputs), width=op.x.width, routing=routing)
        gated = self._experts(inputs, matrices[:count]) | {
            "finish": Finish.GATE,
            "activation": Activation.SILU,
        }
        self._add(Kind.EXPERT_LINEAR, **gated, **self._target(activated), routing=routing)
        down = self._experts(activated, matrices[count:])
        self._add(Kind.EXPERT_LINEAR, **down, **self._target(results), routing=routing)
        self._add(Kind.COMBINE, **self._ends(results, op.out), width=op.out.width, routing=routing)
        self._need_scratch(8 * round_up(count, PANEL))

    def _routing(self, op: Mixture) -> int:
        most = self._max_rows * op.num_active  # A band has at least one choice.
        lists = (self._buffer((of, most), most * of.itemsize // 4) for of in (layout.CHOICE, layout.BAND))
        return self._constant((len(op.experts), op.num_active, op.renormalize, *lists, 0), layout.ROUTING)

    def _lower_attention(self, op: Attention) -> None:
        heads, group = op.heads, op.heads.num_query // op.heads.num_kv
        table, slot = next(self._kv_places)
        fields = self._ends(op.qkv, op.out) | {
            "kv_heads": heads.num_kv,
            "group": group,
            "head_dim": heads.size,
            "scale": op.scale,
            "norms": self._norms(op),
            "window": op.window,
            "table": table,
            "kv_offset": slot * self.slot_bytes,
            "angles": self._angles(op.frequencies),
            "queries": self._buffer(("queries", heads), self._max_rows * op.out.width),
            "parts": self._buffer(("parts", heads), PART_ROWS * heads.num_query * (heads.size + 2 * PANEL)),
        }
        for kind in (Kind.STORE_KV, Kind.ATTEND, Kind.MERGE_SPANS):
            self._add(kind, **fields)
        self._need_scratch(layout.scratch_bytes(self._vocab_size, group, heads.size))

    def _norms(self, op: Norm | Attention) -> int:
        centered, records = isinstance(op, Norm) and op.centered, []
        for gains in gains_of(op):
            addresses = (row.ctypes.data for row in self.weights.norms[gains])
            records.append((*addresses, *gains.weight.shape, centered, gains.eps))
        return self._constant(records, layout.NORM) if records else 0

    def _angles(self, frequencies: tuple[float, ...]) -> int:
        """Layers with the same frequencies share one table of angles, made once a step."""
        key, width = ("angles", frequencies), len(frequencies)
        is_new, table = key not in self._buffers, self._buffer(key, self._max_rows * 2 * width)
        if is_new:
            weights = self._constant(frequencies, np.dtype(np.float32))
            self._add(Kind.ANGLES, weights=weights, width=width, target=table, target_stride=2 * width)
        return table

    def _add(self, kind: Kind, **fields: float) -> None:
        self._rows.append({"kind": kind, **fields})

    def _need_scratch(self, num_bytes: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, round_up(num_bytes, 4096))

    def _matrices(self, op: Op) -> list[Matrix]:
        return matrices_of(op, self.weights.is_int8)

    def _experts(self, rows: _Rows, matrices: list[Matrix]) -> dict[str, int]:
        """All have the shape of the first, and its bias of zeros."""
        addresses = [self.weights.matrices[matrix].words.ctypes.data for matrix in matrices]
        return self._operands(rows, matrices[0]) | {"weights": self._constant(addresses, np.dtype(np.int64))}

    def _operands(self, rows: _Rows, matrix: Matrix) -> dict[str, Any]:
        """Of the product that is added next. In int8, this adds the op that quantizes its rows."""
        fields, source = self._matrix(matrix), self._source(rows)
        if not matrix.is_int8:
            return fields | source
        stride = self.weights.matrices[matrix].form.row_words
        per_token = rows.num_active if isinstance(rows, _PerChoice) else 1
        target = self._buffer(("int8", rows), self._max_rows * per_token * stride)
        self._add(Kind.QUANTIZE, **fields, **source, target=target, target_stride=stride, group=per_token)
        return fields | {"source": target, "source_stride": stride}

    def _matrix(self, matrix: Matrix) -> dict[str, int]:
        panels = self.weights.matrices[matrix]
        self._need_scratch((TILE_ROWS + 1 + panels.form.depth) * WORD_BYTES)  # Totals, and an expanded panel.
        return {
            "weights": panels.words.ctypes.data,
            "bias": panels.bias.ctypes.data,
            "width": len(panels.bias),
            "depth": panels.form.depth,
            "segments": panels.form.segments,
            "panel_bytes": panels.words.strides[0],
        }

    def _ends(self, source: _Rows, target: _Rows) -> dict[str, Any]:
        return self._source(source) | self._target(target)

    def _source(self, rows: _Rows) -> dict[str, int]:
        return dict(zip(("source", "source_stride"), self._locate(rows), strict=True))

    def _target(self, rows: _Rows) -> dict[str, int]:
        return dict(zip(("target", "target_stride"), self._locate(rows), strict=True))

    def _locate(self, rows: _Rows) -> tuple[int, int]:
        value, per_token = rows if isinstance(rows, _PerChoice) else (rows, 1)
        return self._buffer(rows, self._max_rows * per_token * _stride(value)), _stride(value)

    def _constant(self, content: object, dtype: np.dtype) -> int:
        """The address of an array that lives as long as this table."""
        self._constants.append(np.array(content, dtype))
        return self._constants[-1].ctypes.data

    def _buffer(self, key: object, size: int) -> int:
        """The address of `size` words, with slack for vectors that read past the last row."""
        if key not in self._buffers:
            self._buffers[key] = reserve(4 * (size + PANEL), "activations (see max_num_tokens)")
            self._buffers[key][0] = 0  # Or the first request would wait for each buffer's first huge page.
        return self._buffers[key].ctypes.data


def _stride(value: Value) -> int:
    stride = round_up(value.width, PANEL)
    # At a multiple of 512, the rows of a tile would compete for the same cache sets.
    return stride if stride % 512 else stride + PANEL // 2


def _share_out_kv(records: np.ndarray) -> None:
    """The products before each attention of the first group prefetch its KV, each as its size allows."""
    layers = np.flatnonzero(records["kind"] == Kind.ATTEND)
    for before, attention in itertools.pairwise([0, *layers]):
        products = before + np.flatnonzero(records["kind"][before:attention] == Kind.LINEAR)
        if records["table"][attention] == 0:
            ends = np.cumsum([0, *(records["width"] * records["panel_bytes"])[products]])
            records["kv_from"][products], records["kv_to"][products] = (
                ends[:-1] / ends[-1],
                ends[1:] / ends[-1],
            )
            records["kv_offset"][products] = records["kv_offset"][attention]


def _upcoming(kinds: np.ndarray) -> np.ndarray:
    """For each op, the next product whose weights are known by then. A router cannot know its experts."""
    dense = np.flatnonzero(kinds == Kind.LINEAR)
    upcoming = dense[np.searchsorted(dense, np.arange(len(kinds)), "right") % len(dense)]
    experts = np.flatnonzero(kinds == Kind.EXPERT_LINEAR)
    upcoming[experts[::2]] = experts[1::2]
    return np.asarray(upcoming)
