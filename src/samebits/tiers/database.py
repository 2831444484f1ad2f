"""The disk tier's file: an SQLite database of blocks, which drops the least recently used.

SQLite's journal makes it safe against `kill -9` and lets servers share it. Nothing is synced: a
power cut may damage it, and then checksums, or starting a new file, turn that into misses.
"""

import os
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PAGE_BYTES = 16_384
SLACK_PAGES = 24  # For the index pages that a write adds, and their copies in the journal.
LOCK_SECONDS = 5

_OPTIONS = "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;"
# Blobs have a table of their own, since touching a row would rewrite it whole.
_SCHEMA = f"""
    PRAGMA page_size = {PAGE_BYTES};
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS entries
        (id INTEGER PRIMARY KEY, key BLOB UNIQUE, fingerprint TEXT, used INTEGER);
    CREATE TABLE IF NOT EXISTS blobs (id INTEGER PRIMARY KEY, data BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON entries (used);
    CREATE TRIGGER IF NOT EXISTS drop_blob AFTER DELETE ON entries
        BEGIN DELETE FROM blobs WHERE id = old.id; END;
"""


def smallest_size(block_bytes: int) -> int:
    """Room for one block, for the journal of the block that it replaces, and for the indexes."""
    return 2 * (block_bytes * 101 // 100 + SLACK_PAGES * PAGE_BYTES)


def private_file(parent: Path) -> Path:
    """KV gives away the prompts, so it lives in a folder that only this user can enter."""
    folder = parent.expanduser() / f"samebits-kv-{os.getuid()}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder / "blocks.sqlite"


class Database:
    """For one thread. Any method may raise sqlite3.Error or OSError."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        if not path.exists():  # SQLite gives its journal the same mode.
            path.touch(0o600)
        self._connection = sqlite3.connect(path, timeout=LOCK_SECONDS, isolation_level=None)
        if not self._value("SELECT 1 FROM sqlite_master WHERE name = 'drop_blob'"):  # Made last.
            self._connection.executescript(_SCHEMA)
        self._connection.executescript(_OPTIONS)
        if self._used_bytes() > max_bytes:
            with self._writing():
                self._make_room(0)

    def has_other_fingerprints(self, fingerprint: str) -> bool:
        return bool(self._value("SELECT 1 FROM entries WHERE fingerprint != ? LIMIT 1", fingerprint))

    def has(self, key: bytes) -> bool:
        return self._value("SELECT id FROM entries WHERE key = ?", key) is not None

    def read(self, key: bytes) -> bytes | None:
        data: bytes | None = self._value(
            "SELECT CAST(data AS BLOB) FROM entries JOIN blobs USING (id) WHERE key = ?", key
        )
        return data

    def touch(self, keys: Iterable[bytes]) -> None:
        with self._writing():
            rows = ((time.time_ns(), key) for key in keys)
            self._connection.executemany("UPDATE entries SET used = ? WHERE key = ?", rows)

    def write(self, key: bytes, data: bytes, fingerprint: str) -> None:
        with self._writing():
            if not self.has(key):
                self._make_room(len(data))
                row = (key, fingerprint, time.time_ns())
                entry = self._connection.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?)", row).lastrowid
                self._connection.execute("INSERT OR REPLACE INTO blobs VALUES (?, ?)", (entry, data))

    def delete(self, key: bytes) -> None:
        self._connection.execute("DELETE FROM entries WHERE key = ?", [key])

    def delete_all(self, fingerprint: str) -> None:
        self._connection.execute("DELETE FROM entries WHERE fingerprint = ?", [fingerprint])

    def close(self) -> None:
        self._connection.close()

    def _make_room(self, num_bytes: int) -> None:
        oldest = "DELETE FROM entries WHERE id = (SELECT id FROM entries ORDER BY used LIMIT 1)"
        spare = smallest_size(num_bytes) - SLACK_PAGES * PAGE_BYTES // 2
        while self._used_bytes() + spare > self._max_bytes and self._connection.execute(oldest).rowcount:
            pass

    def _used_bytes(self) -> int:
        return int(self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")) * PAGE_BYTES

    def _value(self, query: str, *values: object) -> Any:
        rows = self._connection.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._connection:  # Commits, or rolls back.
            self._connection.execute("BEGIN IMMEDIATE")
            yield
