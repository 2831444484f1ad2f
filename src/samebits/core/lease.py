"""A prompt's blocks, held for another worker to fetch."""

from dataclasses import dataclass
from typing import NamedTuple


class LeaseTerms(NamedTuple):
    id: int
    # The prompts that follow in the same call. They may revoke the lease, since nobody can fetch
    # it before they too are done.
    num_following: int = 0


@dataclass(frozen=True, eq=False)
class Lease:
    id: int
    rank: tuple[float, ...]  # Any earlier sequence that needs memory revokes it.
    blocks: dict[bytes, int]
