"""Whatever bytes the KV wire and the disk tier's file hold, a reader gives sound blocks or none."""

import contextlib
import socket
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import strategies as st
from support import eventually

from samebits.tiers import encoding
from samebits.tiers.database import PAGE_BYTES, private_file
from samebits.tiers.delivery import Delivery
from samebits.tiers.disk import DiskTier
from samebits.transfer.cluster_key import ClusterKey
from samebits.transfer.handoff import Handoff
from samebits.transfer.tcp import TcpTransport
from samebits.transfer.transport import TransferError

BLOCKS = {bytes([index]) * 32: bytes([index + 1]) * 48 for index in range(3)}


def damaged(sound, places=None):
    """Some bytes replaced, inserted or removed, and perhaps the end cut off."""

    def apply(edits, length):
        data = bytearray(sound)
        for start, new, growth in edits:
            data[start : start + max(0, len(new) - growth)] = new
        return bytes(data[:length])

    growths = st.sampled_from([0, 0, 0, 0, 1, -1])
    edit = st.tuples(
        st.integers(0, len(sound)) if places is None else places, st.binary(min_size=1, max_size=4), growths
    )
    lengths = st.sampled_from([None] * 3 + [0]).flatmap(
        lambda end: st.none() if end is None else st.integers(0, len(sound))
    )
    return st.builds(apply, st.lists(edit, max_size=3), lengths)


def frame(data):
    return len(data).to_bytes(4) + data


def key_frame(packed):
    return frame(encoding.encode(b"keys", packed))


SOUND_KEYS = key_frame(msgspec.msgpack.encode(list(BLOCKS)))
SOUND_BLOCKS = b"".join(frame(encoding.encode(*block)) for block in BLOCKS.items())


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "fuzz" * 4)
    return ClusterKey(None)


@pytest.fixture
def transport(key):
    with contextlib.closing(TcpTransport(key, "127.0.0.1", 0, 30, 48)) as transport:
        yield transport


def handoff_at(port):
    return Handoff("127.0.0.1", port, 1, 4e9, 0, False, {})


def say_and_listen(connection, data):
    heard = b""
    with contextlib.suppress(OSError):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        while more := connection.recv(4096):
            heard += more
    return heard


def fetch_from(transport, data):
    """The lists of keys and the blocks that a holder which says `data` gets past the fetcher."""
    lists, blocks = [], {}

    def hold():
        with listener.accept()[0] as connection:
            say_and_listen(connection, data)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        with contextlib.suppress(ConnectionError, TransferError):
            handoff = handoff_at(listener.getsockname()[1])
            blocks.update(transport.fetch(handoff, lambda keys: lists.append(keys) or keys))
    return lists, blocks


def test_a_fetcher_takes_nothing_that_is_damaged(transport, fuzz):
    def check(data):
        lists, blocks = fetch_from(transport, data)
        assert lists in ([], [list(BLOCKS)])
        assert all(BLOCKS[key] == data for key, data in blocks.items())

    sound = frame(b"n" * 16) + SOUND_KEYS + SOUND_BLOCKS
    assert fetch_from(transport, sound) == ([list(BLOCKS)], BLOCKS)
    assert fetch_from(transport, sound.replace(b"\1" * 32, b"\1" * 31 + b"\0", 1)) == ([], {})
    fuzz(check, 150, damaged(sound) | st.binary())


def test_a_sound_checksum_over_a_damaged_list_does_no_harm(transport, fuzz):
    def check(packed):
        _, blocks = fetch_from(transport, frame(b"n") + key_frame(packed) + SOUND_BLOCKS)
        assert all(BLOCKS[key] == data for key, data in blocks.items())

    fuzz(check, 100, damaged(msgspec.msgpack.encode(list(BLOCKS))) | st.binary())


def test_a_holder_answers_only_sound_requests_and_goes_on(transport, key, fuzz):
    handoff = handoff_at(transport.port)
    state = handoff.sign(key)
    holder = SimpleNamespace(
        leased_keys=lambda _: list(BLOCKS), read_leased=lambda _, key: BLOCKS.get(key), revoke=lambda _: None
    )
    transport.serve(holder)

    def check(is_member, data):
        with socket.create_connection(("127.0.0.1", transport.port), 30) as connection:
            nonce = connection.recv(20, socket.MSG_WAITALL)[4:]
            greeting = frame(key.mac(b"fetch", nonce + state) + state) * is_member
            heard = say_and_listen(connection, greeting + data)
        is_sound = data.startswith(SOUND_KEYS)
        assert (SOUND_KEYS + SOUND_BLOCKS * is_sound if is_member else b"").startswith(heard)

    fuzz(check, 150, st.booleans(), damaged(SOUND_KEYS) | st.binary())
    assert dict(transport.fetch(handoff, list)) == BLOCKS


@contextlib.contextmanager
def disk_tier(path):
    tier = DiskTier(path, 1 << 22, "fingerprint")
    yield tier
    tier.close(time.monotonic() + 30)
    assert not tier._thread.is_alive()


def load(tier):
    delivery = Delivery(lambda: None, len(BLOCKS))
    tier.load(SimpleNamespace(keys=frozenset(BLOCKS), choose=sorted), (), delivery)
    eventually(lambda: delivery.is_complete or not tier._thread.is_alive())
    assert delivery.is_complete
    return dict(delivery.take() for _ in range(len(delivery)))


@pytest.fixture
def sound_file(tmp_path):
    with disk_tier(path := private_file(tmp_path)) as tier:
        for block in BLOCKS.items():
            tier.store(*block)
    with disk_tier(path) as tier:
        assert load(tier) == BLOCKS
    return path.read_bytes()


def check_file(content, *statement):
    with tempfile.TemporaryDirectory() as folder:
        (path := private_file(Path(folder))).write_bytes(content)
        if statement:
            with contextlib.closing(sqlite3.connect(path)) as file, contextlib.suppress(sqlite3.Error), file:
                file.execute(*statement)
        with disk_tier(path) as tier:
            assert all(BLOCKS[key] == data for key, data in load(tier).items())
            tier.store(b"new", b"block")
        assert not tier._unwritten


def test_a_damaged_file_is_only_a_miss(sound_file, fuzz):
    # The rest of a page is empty: its header is at the start, and its rows are at the end.
    pages = st.integers(0, len(sound_file) // PAGE_BYTES)
    places = st.builds(lambda page, at: max(0, page * PAGE_BYTES + at), pages, st.integers(-700, 110))
    fuzz(lambda content: check_file(content), 100, damaged(sound_file, places))


def test_rows_of_any_type_are_only_a_miss(sound_file, fuzz):
    columns = [
        "blobs SET data",
        "blobs SET id",
        "entries SET key",
        "entries SET used",
        "entries SET fingerprint",
    ]
    values = st.none() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text() | st.binary()

    def check(column, value):
        check_file(sound_file, f"UPDATE {column} = ? WHERE id = 2", [value])

    fuzz(check, 40, st.sampled_from(columns), values)
