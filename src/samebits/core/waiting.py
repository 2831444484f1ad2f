"""The sequences that hold no KV, in order. Looking at the first costs the same however many wait."""

import heapq
from collections.abc import Iterator

from samebits.core.sequence import Request, Sequence


class WaitingLine:
    def __init__(self) -> None:
        self._heap: list[Sequence] = []
        self._members: set[Sequence] = set()
        self.paused: set[Request] = set()  # Their sequences are members, but `first` skips them.

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(sorted(self._members))

    def first(self) -> Sequence | None:
        while self._heap and (self._heap[0] not in self._members or self._heap[0].request in self.paused):
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, sequence)
        self._members.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It leaves the heap lazily. If it is pushed again meanwhile, both entries stand for it."""
        self._members.remove(sequence)
        self.first()
        if len(self._heap) > 2 * len(self._members):
            self._heap = sorted(self._members)
