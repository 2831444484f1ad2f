"""The op interface. A model is recorded once as a program of these, and names no device."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from samebits.core.geometry import NO_WINDOW


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True)
class Gains:
    """x / sqrt(mean(x²) + eps) * (offset + weight) + bias"""

    weight: Weight
    eps: float
    offset: float = 0.0
    bias: Weight | None = None


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2  # In its tanh form.


@dataclass(frozen=True)
class Value:
    """`width` numbers for each token. A new one replaces the last of its role.

    The residual and what is projected are in fp32. The others feed a product, in the run's dtype.
    """

    role: Literal["residual", "projected", "normed", "attended", "activated"]
    width: int


@dataclass(frozen=True)
class Embed:
    """table[token] * scale + positions[position]"""

    table: Weight
    out: Value
    scale: float = 1.0
    positions: Weight | None = None


@dataclass(frozen=True)
class Norm:
    """If `out` is the residual, the result is added to it."""

    x: Value
    gains: Gains
    out: Value
    centered: bool = False  # The mean is subtracted first.


@dataclass(frozen=True)
class Linear:
    """The projections' outputs side by side. If `out` is the residual, they are added to it."""

    x: Value
    projections: tuple[Projection, ...]
    out: Value
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class GatedLinear:
    """activation(gate(x)) * up(x)"""

    x: Value
    gate: Projection
    up: Projection
    out: Value
    activation: Activation = Activation.SILU

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate, self.up


@dataclass(frozen=True)
class Expert:
    """down(silu(gate(x)) * up(x))"""

    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True)
class Mixture:
    """Add to the residual the outputs of each token's best experts, weighted by softmax(router(x)).

    Ties go to the lowest expert. A token's outputs are summed best first, whoever else uses them.
    """

    x: Value
    router: Weight
    experts: tuple[Expert, ...]
    num_active: int
    renormalize: bool  # The weights of the active ones add up to 1.
    out: Value


@dataclass(frozen=True)
class Heads:
    num_query: int
    num_kv: int
    size: int


@dataclass(frozen=True)
class Attention:
    """Rotate queries and keys, write keys and values to the pool, and attend causally over it."""

    qkv: Value
    heads: Heads
    frequencies: tuple[float, ...]  # Element i of a head pairs with element i + size / 2.
    scale: float
    window: int  # The keys that a token sees, its own among them.
    out: Value
    norms: tuple[Gains, Gains] | None = None  # Of each query head and each key head, before rotation.


@dataclass(frozen=True)
class Head:
    """Logits, and the reads that use them."""

    x: Value
    table: Weight


Op = Embed | Norm | Linear | GatedLinear | Mixture | Attention | Head


def weights_in(part: object) -> Iterator[Weight]:
    """Of an op, or of a list of them."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple | list) or is_dataclass(part):
        for inner in part if isinstance(part, tuple | list) else vars(part).values():
            yield from weights_in(inner)


def num_read(op: Op) -> int:
    """The weights that one token is multiplied by."""
    unused = op.experts[op.num_active :] if isinstance(op, Mixture) else ()
    used = set() if isinstance(op, Embed) else set(weights_in(op)) - set(weights_in(unused))
    return sum(math.prod(weight.shape) for weight in used)


class KvGroups(NamedTuple):
    """How the attention layers divide into groups whose blocks are all the same size."""

    windows: tuple[int, ...]  # For each group.
    places: list[tuple[int, int]]  # For each layer: its group, and its slot in that group's blocks.
    num_slots: int
    slot_values: int  # Keys and values, for one token.


@dataclass
class Program:
    """Records ops in the order in which they run."""

    vocab_size: int
    max_positions: int
    ops: list[Op] = field(default_factory=list)
    stage_kv: KvGroups | None = None  # Set if it is a part of a program, whose groups it keeps.

    def embed(self, table: Weight, scale: float = 1.0, positions: Weight | None = None) -> Value:
        return self._record(Embed(table, Value("residual", table.shape[1]), scale, positions))

    def norm(self, x: Value, gains: Gains, centered: bool = False) -> Value:
        return self._record(Norm(x, gains, Value("normed", x.width), centered))

    def add_norm(self, residual: Value, x: Value, gains: Gains) -> Value:
        return self._record(Norm(x, gains, residual))

    def linear(self, x: Value, *projections: Projection) -> Value:
        width = sum(projection.weight.shape[0] for projection in projections)
        return self._record(Linear(x, projections, Value("projected", width)))

    def add_linear(self, residual: Value, x: Value, projection: Projection) -> Value:
        return self._record(Linear(x, (projection,), residual))

    def activated_linear(self, x: Value, projection: Projection, activation: Activation) -> Value:
        out = Value("activated", projection.weight.shape[0])
        return self._record(Linear(x, (projection,), out, activation))

    def gated_linear(
        self, x: Value, gate: Projection, up: Projection, activation: Activation = Activation.SILU
    ) -> Value:
        return self._record(GatedLinear(x, gate, up, Value("activated", up.weight.shape[0]), activation))

    def add_mixture(
        self,
        residual: Value,
        x: Value,
        router: Weight,
        experts: tuple[Expert, ...],
        num_active: int,
        renormalize: bool,
    ) -> Value:
        return self._record(Mixture(x, router, experts, num_active, renormalize, residual))

    def attention(
        self,
        qkv: Value,
        heads: Heads,
        frequencies: tuple[float, ...],
        scale: float,
        window: int | None,
        norms: tuple[Gains, Gains] | None = None,
    ) -> Value:
        out = Value("attended", heads.num_query * heads.size)
        return self._record(Attention(qkv, heads, frequencies, scale, self._window(window), out, norms))

    def head(self, x: Value, table: Weight) -> None:
        self.ops.append(Head(x, table))

    def _record(self, op: Embed | Norm | Linear | GatedLinear | Mixture | Attention) -> Value:
        self.ops.append(op)
        return op.out

    def _window(self, size: int | None) -> int:
        return size if size and size < self.max_positions else NO_WINDOW

    def narrow_windows(self, sizes: list[int]) -> None:
        """Limit each layer's attention. The sizes repeat over the layers."""
        limits = map(self._window, itertools.cycle(sizes))
        self.ops = [
            replace(op, window=min(op.window, next(limits))) if isinstance(op, Attention) else op
            for op in self.ops
        ]

    def kv_groups(self) -> KvGroups:
        if self.stage_kv:
            return self.stage_kv
        layers = [op for op in self.ops if isinstance(op, Attention)]
        counts = Counter(layer.window for layer in layers)
        # Few groups make scheduling cheap, but a group that is not full wastes its empty slots.
        num_slots = max(
            size
            for size in range(1, len(layers) + 1)
            if sum(-count % size for count in counts.values()) <= len(layers) / 8
        )
        seen = {window: itertools.count() for window in counts}
        # Layers take turns among their window's groups, so any run of layers fills all groups alike.
        slots = [
            (layer.window, *divmod(next(seen[layer.window]), -(-counts[layer.window] // num_slots))[::-1])
            for layer in layers
        ]
        groups = list(dict.fromkeys(slot[:2] for slot in slots))
        places = [(groups.index(slot[:2]), slot[2]) for slot in slots]
        slot_values = max(2 * layer.heads.num_kv * layer.heads.size for layer in layers)
        return KvGroups(tuple(window for window, _ in groups), places, num_slots, slot_values)

    @property
    def has_head(self) -> bool:
        return isinstance(self.ops[-1], Head)

    @property
    def residual(self) -> Value:
        return next(op.out for op in self.ops if not isinstance(op, Head) and op.out.role == "residual")

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weights_in(self.ops)))

    def num_weights(self) -> int:
        """Those that a step of one token reads."""
        return sum(map(num_read, self.ops))

    def keys_per_token(self) -> float:
        """The keys that a token attends to for as many FLOP as its linear layers take."""
        in_layers = sum(num_read(op) for op in self.ops if not isinstance(op, Head))
        return in_layers / sum(2 * op.out.width for op in self.ops if isinstance(op, Attention))
