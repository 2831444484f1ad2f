"""A request for KV that the pool lacks. Whatever does not arrive is computed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from samebits.core.geometry import Geometry
from samebits.core.prefixes import Boundary, longest_prefix
from samebits.core.sequence import Sequence


@dataclass(frozen=True, eq=False)
class Fetch:
    """Any thread may use `keys`, `peer` and `choose`."""

    sequence: Sequence
    epoch: int
    keys: frozenset[bytes]
    geometry: Geometry
    boundaries: list[Boundary]
    limit: int
    spare_blocks: list[int]  # The sequence holds them, and they are still empty.
    peer: Any = None

    @property
    def is_stale(self) -> bool:
        """Its sequence has been preempted, or has ended."""
        return self.epoch != self.sequence.epoch

    def choose(self, available: Collection[bytes]) -> list[bytes]:
        """The keys worth loading: none past a gap, and none that a window has left behind."""
        prefix = longest_prefix(
            self.geometry, self.boundaries, self.limit, lambda key: key in available or key not in self.keys
        )
        return [key for keys in prefix.keys for key in keys if key in self.keys]
