"""Which blocks a sequence holds: prefix hits, growth, publication and release."""

import itertools
from typing import NamedTuple

from samebits.core.block_pool import BlockPool
from samebits.core.fetch import Fetch
from samebits.core.geometry import Geometry
from samebits.core.plan import NO_BLOCK, Plan
from samebits.core.prefixes import KeyChain, group_key, longest_prefix
from samebits.core.score_cache import ScoreCache
from samebits.core.sequence import Sequence


class Hit(NamedTuple):
    """What a sequence could start from. If it ends in mid-block, that block is copied."""

    num_tokens: int
    blocks: list[list[int]]  # For each group, those that its window still needs.
    coming: bool  # An earlier sequence is computing what would make it longer.
    worth_fetching: bool  # The lower tiers may have what would.

    @property
    def shared(self) -> list[int]:
        return [block for blocks in self.blocks for block in blocks]


class KvCache:
    def __init__(
        self, geometry: Geometry, fingerprint: str, reuse: bool = True, has_tiers: bool = False
    ) -> None:
        self.geometry = geometry
        self.pool = BlockPool(geometry.num_blocks)
        self._keys = KeyChain(geometry, fingerprint, reuse)
        self.scores = ScoreCache(self._keys, geometry.block_size)
        self._has_tiers = has_tiers
        self._narrowest = min(geometry.windows)
        self._computing: dict[bytes, Sequence] = {}

    def forget(self, fingerprint: str) -> None:
        """Empty the index, and root it anew. Blocks that are held keep their KV."""
        for key in list(self.pool.block_of):
            self.pool.forget(key)
        self.scores.clear()
        self._keys.fingerprint = fingerprint

    def look_up(self, sequence: Sequence) -> Hit:
        limit, size = self._hit_limit(sequence), self.geometry.block_size
        boundaries = self._keys.boundaries(sequence, 0, len(sequence.tokens))
        if not self._has_room_to_copy(sequence):
            boundaries = (boundary for boundary in boundaries if boundary[0] % size == 0)
        length, keys = longest_prefix(self.geometry, boundaries, limit, self.pool.block_of.__contains__)
        following = self._keys.boundaries(sequence, length, length - length % size + size)
        coming = length < limit and any(self._computing.get(key, sequence) < sequence for _, key in following)
        if scores_key := self.scores.next_key(sequence):
            scorer = self._computing.get(scores_key, sequence)
            coming = coming or (scorer < sequence and scorer.request.scoring is not None)
        blocks = [[self.pool.block_of[key] for key in group] for group in keys]
        has_source = self._has_tiers or sequence.request.peer is not None
        return Hit(
            length, blocks, coming, has_source and length < limit and sequence.hit_before_fetch is None
        )

    def _hit_limit(self, sequence: Sequence) -> int:
        """A position whose logits are needed has to be computed, cached or not."""
        request, limit = sequence.request, len(sequence.tokens) - 1
        if request.num_scores_planned < request.num_scores:
            limit = request.num_scores_planned
        return limit if self._has_room_to_copy(sequence) else limit - limit % self.geometry.block_size

    def _has_room_to_copy(self, sequence: Sequence) -> bool:
        """Not if the sequence alone may need the whole pool."""
        geometry = self.geometry
        return geometry.most_held(len(sequence.tokens) + 1) + len(geometry.windows) <= geometry.num_blocks

    def num_missing(self, sequence: Sequence, hit: Hit, num_wanted: int) -> int:
        """How many new blocks a sequence needs beyond a hit."""
        whole = hit.num_tokens // self.geometry.block_size
        if hit.worth_fetching and hit.num_tokens % self.geometry.block_size == 0:
            whole -= self._has_room_to_copy(sequence)  # What is fetched may end in a block to copy.
        return sum(length - whole for length in self._table_lengths(hit.num_tokens, num_wanted))

    def start(self, sequence: Sequence, hit: Hit, num_wanted: int, plan: Plan | None) -> None:
        """Without a plan to copy in, the new blocks are for a fetch to fill."""
        geometry, whole = self.geometry, hit.num_tokens // self.geometry.block_size
        self.pool.hold(hit.shared)
        sequence.num_hit = sequence.num_computed = sequence.num_planned = hit.num_tokens
        tables = [
            [NO_BLOCK] * geometry.first_block(window, hit.num_tokens) + blocks
            for window, blocks in zip(geometry.windows, hit.blocks, strict=True)
        ]
        sequence.tables = [table[:whole] for table in tables]
        self.grow(sequence, num_wanted)
        sequence.last_step = plan.number if plan else 0
        for found, own in zip(tables, sequence.tables, strict=True):
            if plan and found[whole:]:
                plan.copies.append((found[whole], own[whole]))
            self.pool.release(found[whole:], sequence.last_step)
        for _, key in self._keys.boundaries(sequence, hit.num_tokens, num_wanted):
            self._computing.setdefault(key, sequence)

    def horizon(self, sequence: Sequence, num_wanted: int) -> int:
        """How far the sequence can be planned, once it has grown."""
        if num_wanted <= self._narrowest:
            return num_wanted
        return self.geometry.horizon(self._narrowest, sequence.num_computed, num_wanted)

    def shortfall(self, sequence: Sequence, num_wanted: int) -> int:
        if num_wanted <= min(map(len, sequence.tables)) * self.geometry.block_size:
            return 0
        lengths = self._table_lengths(sequence.num_computed, num_wanted)
        return sum(
            max(0, length - len(table)) for length, table in zip(lengths, sequence.tables, strict=True)
        )

    def grow(self, sequence: Sequence, num_wanted: int) -> None:
        # Tables are replaced and never changed, because plans in flight refer to them.
        lengths = self._table_lengths(sequence.num_computed, num_wanted)
        sequence.tables = [
            table + [self.pool.allocate() for _ in range(length - len(table))]
            for table, length in zip(sequence.tables, lengths, strict=True)
        ]

    def _table_lengths(self, num_computed: int, num_wanted: int) -> list[int]:
        geometry = self.geometry
        return [
            geometry.blocks_for(geometry.horizon(window, num_computed, num_wanted))
            for window in geometry.windows
        ]

    def confirm(self, sequence: Sequence, num_computed: int) -> None:
        """This much KV now exists: index it, and let go of what the windows have passed."""
        before, sequence.num_computed = sequence.num_computed, num_computed
        size, last_tail = self.geometry.block_size, max(len(sequence.request.prompt), sequence.tail_at)
        # Most steps add one token in mid-block, and are spared the search for a boundary.
        if before // size < num_computed // size or before < last_tail:
            self._publish(sequence, before, num_computed)
        if before <= sequence.tail_at < num_computed:
            self._forget_tail(sequence)
        if num_computed >= self._narrowest:
            self._slide_windows(sequence, before, num_computed)

    def mark_tail(self, sequence: Sequence) -> None:
        """Index the KV up to where it is confirmed, even in mid-block, to be continued from there."""
        if (computed := sequence.num_computed) > max(sequence.num_hit, sequence.tail_at):
            sequence.tail_at = computed
            self._publish(sequence, computed - 1, computed)

    def _forget_tail(self, sequence: Sequence) -> None:
        """It has served its turn, and would only crowd the cache."""
        if (length := sequence.tail_at) % self.geometry.block_size and length != len(sequence.request.prompt):
            for _, key in self._keys.boundaries(sequence, length - 1, length):
                for group in range(len(self.geometry.windows)):
                    self.pool.forget(group_key(key, group))

    def _slide_windows(self, sequence: Sequence, before: int, num_computed: int) -> None:
        for group, window in enumerate(self.geometry.windows):
            start, end = (self.geometry.first_block(window, position) for position in (before, num_computed))
            if start < end:
                table, sequence.tables = sequence.tables[group], sequence.tables[:]
                # Plans in flight start from the confirmed position, so none reads these.
                self.pool.release(table[start:end], 0)
                sequence.tables[group] = [NO_BLOCK] * end + table[end:]

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        for length, key in self._keys.boundaries(sequence, start, end):
            for group, table in enumerate(sequence.tables):
                if (block := table[(length - 1) // self.geometry.block_size]) != NO_BLOCK:
                    self.pool.publish(group_key(key, group), block)
            self._computing.pop(key, None)

    def release(self, sequence: Sequence) -> None:
        computed = sequence.num_computed
        for _, key in self._keys.boundaries(sequence, computed, len(sequence.tokens)):
            if self._computing.get(key) is sequence:
                del self._computing[key]
        if not sequence.finished:
            self.mark_tail(sequence)
        # By position, so that the groups of a prefix are evicted together.
        columns = itertools.zip_longest(*sequence.tables, fillvalue=NO_BLOCK)
        self.pool.release(
            [block for column in columns for block in column if block != NO_BLOCK], sequence.last_step
        )
        sequence.tables = []
        sequence.num_computed = sequence.num_planned = 0
        sequence.epoch += 1

    def plan_fetch(self, sequence: Sequence) -> Fetch:
        boundaries = list(self._keys.boundaries(sequence, 0, len(sequence.tokens)))
        keys = (group_key(key, group) for _, key in boundaries for group in range(len(self.geometry.windows)))
        missing = frozenset(key for key in keys if key not in self.pool.block_of)
        peer, sequence.request.peer = sequence.request.peer, None
        sequence.fetched_from_peer = peer is not None
        whole = sequence.num_hit // self.geometry.block_size
        spare = [block for table in sequence.tables for block in table[whole:]][::-1]
        limit = self._hit_limit(sequence)
        return Fetch(sequence, sequence.epoch, missing, self.geometry, boundaries, limit, spare, peer)

    def hold_prompt(self, sequence: Sequence) -> dict[bytes, int]:
        """Hold what the pool has of all that another worker needs to go on from the prompt."""
        length = len(sequence.request.prompt)
        boundaries = self._keys.boundaries(sequence, 0, length)
        prefix = longest_prefix(self.geometry, boundaries, length - 1, self.pool.block_of.__contains__)
        blocks = {key: self.pool.block_of[key] for keys in prefix.keys for key in keys}
        self.pool.hold(blocks.values())
        return blocks

    def adopt(self, fetch: Fetch, key: bytes) -> int | None:
        """The block that a fetched key's data goes to, if it is needed. The caller fills it at once."""
        if fetch.is_stale or key in self.pool.block_of or not fetch.spare_blocks:
            return None
        self.pool.publish(key, block := fetch.spare_blocks.pop())
        return block
