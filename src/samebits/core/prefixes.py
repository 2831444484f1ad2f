"""The keys of a sequence's prefixes, and the longest prefix that a set of blocks can serve.

A key is a chained hash of the fingerprint, the salt and every token up to the end of a block. Two
places in mid-block get a key too: the end of the prompt, which is all it takes for the samples of a
request to share it, and where the sequence was preempted or forked.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from samebits.core.geometry import Geometry
from samebits.core.sequence import Sequence

type Boundary = tuple[int, bytes]  # A length, and the key of the prefix that long.


class Prefix(NamedTuple):
    num_tokens: int
    keys: list[list[bytes]]  # For each group, of the blocks that its window still needs.


def group_key(key: bytes, group: int) -> bytes:
    return key + group.to_bytes(2)


def group_of(key: bytes) -> int:
    return int.from_bytes(key[-2:])


class KeyChain:
    def __init__(self, geometry: Geometry, fingerprint: str, reuse: bool) -> None:
        self._size, self._reuse = geometry.block_size, reuse
        self.fingerprint, self._shape = fingerprint, (geometry.block_size, geometry.windows)

    def boundaries(self, sequence: Sequence, start: int, end: int) -> Iterator[Boundary]:
        """Those above `start` and up to `end`, in order."""
        size, prompt = self._size, len(sequence.request.prompt)
        end = min(end, len(sequence.tokens))
        if not self._reuse and not sequence.request.search:
            is_shared = len(sequence.request.sequences) > 1 or sequence.request.owner is not None
            end = min(end, prompt) if is_shared else 0
        lengths = range(start - start % size + size, end + 1, size)
        tails = [length for length in (prompt, sequence.tail_at) if start < length <= end]
        for length in sorted({*lengths, *tails}) if tails else lengths:
            yield length, self._key(sequence, length)

    def _key(self, sequence: Sequence, length: int) -> bytes:
        whole, keys = length // self._size, sequence.keys
        while len(keys) < whole:
            keys.append(self._link(sequence, len(keys), (len(keys) + 1) * self._size))
        return self._link(sequence, whole, length) if length % self._size else keys[whole - 1]

    def _link(self, sequence: Sequence, index: int, end: int) -> bytes:
        parent = sequence.keys[index - 1] if index else self._root(sequence)
        return hashlib.sha256(parent + sequence.tokens[index * self._size : end].tobytes()).digest()

    def _root(self, sequence: Sequence) -> bytes:
        # With reuse off, a request's rank keeps its blocks to its own samples.
        if (owner := sequence.request.owner) is None:
            owner = "" if self._reuse else sequence.request.rank
        root = ((self.fingerprint, *self._shape), sequence.request.cache_salt, owner)
        return hashlib.sha256(repr(root).encode()).digest()


def longest_prefix(
    geometry: Geometry, boundaries: Iterable[Boundary], limit: int, has: Callable[[bytes], bool]
) -> Prefix:
    """The most tokens, up to `limit`, at which every group has its whole window."""
    size, windows = geometry.block_size, geometry.windows
    whole: list[bytes] = []
    gaps: dict[int, int] = {}  # For a group, the last whole block that it lacks.
    best, last_key = 0, b""

    def spans_gap(position: int) -> bool:
        return any(gap >= geometry.first_block(windows[group], position) for group, gap in gaps.items())

    for length, key in boundaries:
        if len(whole) * size >= limit or (gaps and spans_gap(limit)):
            break
        absent = [group for group in range(len(windows)) if not has(group_key(key, group))]
        if not absent and not (gaps and spans_gap(min(length, limit))):
            best, last_key = min(length, limit), key
        if length % size == 0:
            gaps |= dict.fromkeys(absent, len(whole))
            whole.append(key)
    keys = [*whole[: geometry.blocks_for(best) - 1], last_key] if best else []
    needed = (keys[geometry.first_block(window, best) :] for window in windows)
    return Prefix(best, [[group_key(key, group) for key in keys] for group, keys in enumerate(needed)])
