"""KV over TCP. Each message is a frame: its length in four bytes, then itself.

    holder:   a nonce
    fetcher:  a MAC of the nonce and the handoff, then the handoff
    holder:   the keys of the lease
    fetcher:  the keys that it wants, which may be none
    holder:   each of those blocks; then the lease is given up

Blocks and lists of keys are encoded with a checksum.
The nonce keeps out a client that has seen a handoff but lacks the cluster key.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from samebits.core.plan import BlockData
from samebits.tiers import encoding
from samebits.transfer.cluster_key import MAC_BYTES, ClusterKey
from samebits.transfer.handoff import Handoff, verify
from samebits.transfer.sockets import listen, read_exactly, within
from samebits.transfer.transport import Holder, TransferError

STALL_SECONDS = 3.0  # Of silence, after which computing the KV is the better bet.
MAX_GREETING_BYTES = 8192
MAX_CALLERS = 128
MAX_KEYS_BYTES = 64 << 20
_KEYS = b"keys"  # Stands where a block has its key, so that neither passes for the other.


class _Channel:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self._connection = connection
        self._watch = within(timeout, TransferError("it took longer than kv_transfer_timeout_ms"))
        connection.settimeout(min(timeout, STALL_SECONDS))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, first: bytes, rest: bytes = b"") -> None:
        """The rest is not copied."""
        self._connection.sendall((len(first) + len(rest)).to_bytes(4) + first)
        self._connection.sendall(rest)

    def receive(self, limit: int) -> memoryview:
        if (length := int.from_bytes(self._read(4))) > limit:
            raise TransferError("a frame is too long")
        return self._read(length)

    def send_checked(self, key: bytes, data: bytes) -> None:
        self.send(encoding.header(key, data), data)

    def receive_checked(self, key: bytes, limit: int) -> memoryview | None:
        return encoding.decode(key, self.receive(encoding.HEADER_BYTES + limit))

    def send_keys(self, keys: list[bytes]) -> None:
        self.send_checked(_KEYS, msgspec.msgpack.encode(keys))

    def receive_keys(self) -> list[bytes]:
        if (data := self.receive_checked(_KEYS, MAX_KEYS_BYTES)) is not None:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.msgpack.decode(data, type=list[bytes])
        raise TransferError("a list of keys is damaged, or of another version")

    def _read(self, length: int) -> memoryview:
        return memoryview(read_exactly(self._connection, length, self._watch))


class TcpTransport:
    def __init__(self, key: ClusterKey, host: str, port: int, timeout: float, block_bytes: int) -> None:
        self._key, self._timeout, self._block_bytes = key, timeout, block_bytes
        self._listener = listen(host, port, backlog=1024)
        self.port: int = self._listener.getsockname()[1]

    def serve(self, holder: Holder) -> None:
        threading.Thread(target=self._accept, args=[holder], name="samebits-kv", daemon=True).start()

    def fetch(
        self, handoff: Handoff, choose: Callable[[list[bytes]], list[bytes]]
    ) -> Iterator[tuple[bytes, BlockData]]:
        address = (handoff.host, handoff.port)
        with socket.create_connection(address, min(self._timeout, STALL_SECONDS)) as connection:
            channel, state = _Channel(connection, self._timeout), handoff.sign(self._key)
            nonce = bytes(channel.receive(MAX_GREETING_BYTES))
            channel.send(self._key.mac(b"fetch", nonce + state) + state)
            wanted = choose(channel.receive_keys())
            channel.send_keys(wanted)
            for key in wanted:
                data = channel.receive_checked(key, self._block_bytes)
                if data is None or len(data) != self._block_bytes:
                    raise TransferError("a block failed its checksum")
                yield key, data

    def close(self) -> None:
        with contextlib.suppress(OSError):  # This wakes the thread that accepts.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, holder: Holder) -> None:
        threads = ThreadPoolExecutor(MAX_CALLERS, "samebits-kv")
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
                threads.submit(self._answer, connection, holder)
            except OSError, RuntimeError:  # Closed, or out of file descriptors or threads for now.
                time.sleep(0.05)
        threads.shutdown(wait=False)

    def _answer(self, connection: socket.socket, holder: Holder) -> None:
        # The fetcher counts and reports whatever goes wrong.
        with connection, contextlib.suppress(OSError):
            channel, nonce = _Channel(connection, self._timeout), secrets.token_bytes(16)
            channel.send(nonce)
            greeting = bytes(channel.receive(MAX_GREETING_BYTES))
            proof, state = greeting[:MAC_BYTES], greeting[MAC_BYTES:]
            is_member = hmac.compare_digest(proof, self._key.mac(b"fetch", nonce + state))
            if is_member and (handoff := verify(state, self._key)):
                try:
                    self._send_blocks(channel, holder, handoff.lease_id)
                finally:
                    holder.revoke(handoff.lease_id)

    def _send_blocks(self, channel: _Channel, holder: Holder, lease_id: int) -> None:
        channel.send_keys(holder.leased_keys(lease_id))
        for key in channel.receive_keys():
            if (data := holder.read_leased(lease_id, key)) is None:
                return
            channel.send_checked(key, data)
