"""What `opaque_state` holds. A worker connects only to an address that it finds here, signed."""

import hmac

import msgspec

from samebits.transfer.cluster_key import MAC_BYTES, ClusterKey


class Handoff(msgspec.Struct, frozen=True):
    host: str
    port: int
    lease_id: int
    expires: float  # Seconds since the epoch.
    seed: int
    is_private: bool  # The sender has reuse off, so the keys of these blocks are rooted in the lease.
    identity: dict[str, str]  # The parts of the sender's fingerprint.
    is_updated: bool = False  # The sender's weights are not those that it started with.

    def sign(self, key: ClusterKey) -> bytes:
        body = msgspec.msgpack.encode(self)
        return key.mac(b"handoff", body) + body


def verify(state: bytes, key: ClusterKey) -> Handoff | None:
    signature, body = state[:MAC_BYTES], state[MAC_BYTES:]
    if not hmac.compare_digest(signature, key.mac(b"handoff", body)):
        return None
    try:
        return msgspec.msgpack.decode(body, type=Handoff)
    except msgspec.DecodeError:  # From another version of samebits.
        return None


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """The names of the parts in which two fingerprints differ."""
    return ", ".join(name for name in ours | theirs if ours.get(name) != theirs.get(name))
