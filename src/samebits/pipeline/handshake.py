"""The connection to a stage on another machine. Each end proves the secret before any message is read.

stage:   a nonce
engine:  a nonce, and a MAC of both
stage:   another MAC of both
"""

import contextlib
import hmac
import secrets
import socket

from samebits.pipeline.channel import SILENCE_SECONDS
from samebits.transfer.cluster_key import MAC_BYTES
from samebits.transfer.sockets import read_exactly, within

NONCE_BYTES = 16
CONNECT_SECONDS = 60  # Strangers who came first may each hold the stage up for a moment.


def accept_engine(listener: socket.socket, secret: bytes) -> socket.socket:
    """Turn callers away until one has the secret."""
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError):
            connection.settimeout(SILENCE_SECONDS)
            connection.sendall(ours := secrets.token_bytes(NONCE_BYTES))
            answer = read_exactly(
                connection, NONCE_BYTES + MAC_BYTES, within(SILENCE_SECONDS, TimeoutError())
            )
            nonces = ours + answer[:NONCE_BYTES]
            _check(answer[NONCE_BYTES:], _proof(secret, b"engine", nonces))
            connection.sendall(_proof(secret, b"stage", nonces))
            return _tuned(connection)
        connection.close()


def connect_to_stage(address: tuple[str, int], secret: bytes) -> socket.socket:
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.create_connection(address, CONNECT_SECONDS))
        ours = secrets.token_bytes(NONCE_BYTES)
        nonces = bytes(read_exactly(connection, NONCE_BYTES)) + ours
        connection.sendall(ours + _proof(secret, b"engine", nonces))
        _check(read_exactly(connection, MAC_BYTES), _proof(secret, b"stage", nonces))
        undo.pop_all()
    return _tuned(connection)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _check(given: bytearray, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise ConnectionError("the other end lacks the cluster key")


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # Heartbeats are not awaited during slow calls. The kernel then tells of a machine that has vanished.
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": SILENCE_SECONDS - 1}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
