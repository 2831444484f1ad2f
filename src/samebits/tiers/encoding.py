"""A block outside the process: the format's version, a checksum, then the runner's bytes."""

import xxhash

VERSION = b"sbkv0001"
HEADER_BYTES = len(VERSION) + 16


def header(key: bytes, data: bytes | memoryview) -> bytes:
    # The key is hashed too, so a sound block in the wrong place fails as a damaged one does.
    checksum = xxhash.xxh3_128(key)
    checksum.update(data)
    return VERSION + checksum.digest()


def encode(key: bytes, data: bytes) -> bytes:
    return header(key, data) + data


def decode(key: bytes, encoded: bytes | memoryview) -> memoryview | None:
    """None if the block is damaged, or of another version."""
    data = memoryview(encoded)[HEADER_BYTES:]
    return data if encoded[:HEADER_BYTES] == header(key, data) else None
