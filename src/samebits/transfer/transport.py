"""The interface that a way of moving blocks implements. `tcp.py` is one; RDMA could be another."""

from collections.abc import Callable, Iterator
from typing import Protocol

from samebits.core.plan import BlockData
from samebits.transfer.handoff import Handoff


class TransferError(OSError):
    """Its message is safe to log."""


class Holder(Protocol):
    """The worker that has the blocks. Any thread may call it."""

    def leased_keys(self, lease_id: int) -> list[bytes]: ...

    def read_leased(self, lease_id: int, key: bytes) -> bytes | None:
        """None if the lease is gone."""

    def revoke(self, lease_id: int) -> None: ...


class Transport(Protocol):
    port: int

    def serve(self, holder: Holder) -> None:
        """From now on, and on threads of its own."""

    def fetch(
        self, handoff: Handoff, choose: Callable[[list[bytes]], list[bytes]]
    ) -> Iterator[tuple[bytes, BlockData]]:
        """The chosen blocks of a lease, each checked. It ends the lease, and may raise OSError."""

    def close(self) -> None: ...
