"""The shape of the KV pool, and the arithmetic of attention windows.

Layers that share a window form groups of equal size, and a block holds one group's KV for a run of
tokens. All blocks are thus alike, and one allocator serves every group.
"""

import bisect
from dataclasses import dataclass, replace

NO_WINDOW = 2**40


@dataclass(frozen=True, slots=True)
class Geometry:
    num_blocks: int
    block_size: int
    windows: tuple[int, ...] = (NO_WINDOW,)  # For each group: the keys that a token sees, its own too.
    reach: int = 1  # How far past its confirmed KV a sequence may hold blocks of a windowed group.

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def first_block(self, window: int, position: int) -> int:
        """The first block that the token at `position` reads."""
        return max(0, position - window + 1) // self.block_size

    def horizon(self, window: int, num_computed: int, num_wanted: int) -> int:
        """The tokens that a group has blocks for. From the start it takes all that it ever holds."""
        return min(num_wanted, max(num_computed, window) + self.reach)

    def most_held(self, length: int) -> int:
        """The blocks that a sequence may hold at once, on its way to this length."""
        return sum(
            min(self.blocks_for(length), self.blocks_for(window + self.reach) + 1) for window in self.windows
        )

    def fits_search(self, width: int, prompt: int, length: int) -> bool:
        """Whether beams of this length fit, if they share no more than the prompt's whole blocks."""
        shared = prompt // self.block_size
        whole = shared + width * (self.blocks_for(length) - shared)
        needs = (min(whole, width * (self.blocks_for(window + self.reach) + 1)) for window in self.windows)
        return sum(needs) <= self.num_blocks

    def longest_sequence(self, limit: int) -> int:
        return bisect.bisect_right(range(limit + 1), self.num_blocks, key=self.most_held) - 1

    def with_reach(self, wanted: int, max_seq_len: int) -> Geometry:
        """The longest reach, up to `wanted`, with which one sequence still fits."""

        def held(reach: int) -> int:
            return replace(self, reach=reach).most_held(max_seq_len)

        return replace(self, reach=bisect.bisect_right(range(1, wanted + 1), self.num_blocks, key=held))
