"""The allocator of KV blocks, and the index of what they hold. Only it says what fits."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held, draining (released, but a plan in flight uses it), cached or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._last_step: dict[int, int] = {}
        self._draining: dict[int, None] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # In order of eviction.
        self._empty: list[int] = []
        self._evicted: list[tuple[bytes, int]] = []
        self._num_touched = 0  # Blocks from here up were never used, and take no memory yet.
        self._completed_step = 0
        self.block_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def fits(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Whether `count` blocks can be allocated now, once the `shared` ones are held."""
        free = self.num_blocks - len(self._holders) - len(self._draining)
        return count <= free - sum(block in self._cached for block in shared)

    def will_fit(self, count: int, shared: Sequence[int] = ()) -> bool:
        """The same, after the plans in flight."""
        free = self.num_blocks - len(self._holders)
        return count <= free - sum(block not in self._holders for block in shared)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            self._evicted.append((self._keys_of[block][-1], block))
            for key in self._keys_of.pop(block):
                del self.block_of[key]
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._cached.pop(block, None)
            self._draining.pop(block, None)

    def release(self, blocks: Sequence[int], last_step: int) -> None:
        """The one way back. A block is not given out again before plan `last_step` is complete."""
        # Backwards, so that a prefix is evicted after what follows it.
        for block in reversed(blocks):
            self._last_step[block] = max(last_step, self._last_step.get(block, 0))
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._set_aside(block)

    def complete(self, step: int) -> None:
        self._completed_step = step
        draining, self._draining = self._draining, {}
        for block in draining:
            self._set_aside(block)

    def _set_aside(self, block: int) -> None:
        if self._last_step[block] > self._completed_step:
            self._draining[block] = None
        elif block in self._keys_of:
            self._cached[block] = None
        else:
            self._empty.append(block)

    def take_evicted(self) -> list[tuple[bytes, int]]:
        """The blocks that were reused since the last call, and the keys of what they still hold."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def list_cached(self) -> list[tuple[bytes, int]]:
        """In order of eviction."""
        return [(self._keys_of[block][-1], block) for block in self._cached]

    def forget(self, key: bytes) -> None:
        if (block := self.block_of.pop(key, None)) is None:
            return
        self._keys_of[block].remove(key)
        if not self._keys_of[block]:
            del self._keys_of[block]
            if block in self._cached:
                del self._cached[block]
                self._empty.append(block)

    def publish(self, key: bytes, block: int) -> None:
        """Index a held block. One that is still filling may later gain a second, longer key."""
        if key not in self.block_of:
            self.block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)
