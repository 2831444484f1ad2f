"""Blocks on their way from the thread that fetches them to the engine's."""

import threading
from collections import deque
from collections.abc import Callable

from samebits.core.plan import BlockData


class Delivery:
    def __init__(self, on_change: Callable[[], None], capacity: float) -> None:
        self._on_change, self._capacity = on_change, capacity
        self._blocks: deque[tuple[bytes, BlockData]] = deque()
        self._has_room = threading.Condition()
        self.is_complete = False
        self.is_abandoned = False

    def __len__(self) -> int:
        return len(self._blocks)

    def put(self, key: bytes, data: BlockData) -> bool:
        """It waits while the engine is behind. False means that nothing more is wanted."""
        with self._has_room:
            self._has_room.wait_for(lambda: len(self._blocks) < self._capacity or self.is_abandoned)
            if self.is_abandoned:
                return False
            self._blocks.append((key, data))
        self._on_change()
        return True

    def complete(self) -> None:
        self.is_complete = True
        self._on_change()

    def take(self) -> tuple[bytes, BlockData]:
        with self._has_room:
            self._has_room.notify()
            return self._blocks.popleft()

    def abandon(self) -> None:
        with self._has_room:
            self.is_abandoned = True
            self._has_room.notify()
