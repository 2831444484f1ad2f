"""The secret that the workers and the router of one cluster share."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from samebits.errors import StartupError

MAC_BYTES = 32
SHORTEST = 16


class ClusterKey:
    def __init__(self, folder: Path) -> None:
        """From the environment, or else from a file in `folder` that one user's workers share."""
        self._secret = os.environ.get("SAMEBITS_CLUSTER_KEY", "").encode() or _read_or_create(
            folder / "cluster.key"
        )
        if len(self._secret) < SHORTEST:  # Whoever sees a signature could try every short one.
            raise StartupError(
                f"SAMEBITS_CLUSTER_KEY needs at least {SHORTEST} characters, and should be random"
            )

    def mac(self, purpose: bytes, message: bytes = b"") -> bytes:
        return hmac.digest(self._secret, purpose + b"\0" + message, "sha256")

    @property
    def bearer(self) -> str:
        """What the router shows to workers. It is derived, so whoever sees it cannot sign a handoff."""
        return self.mac(b"bearer").hex()


def _read_or_create(path: Path) -> bytes:
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Linked into place whole, so workers that start together all end up with the first one's.
            with tempfile.NamedTemporaryFile(dir=path.parent) as file, contextlib.suppress(FileExistsError):
                file.write(secrets.token_hex(32).encode())
                file.flush()
                os.link(file.name, path)
        status, secret = path.stat(), path.read_bytes()
        if status.st_uid != os.getuid() or status.st_mode & 0o077 or not secret:
            raise PermissionError(f"{path} must be yours alone, and not empty")
    except OSError as error:
        raise StartupError(f"there is no cluster key; set SAMEBITS_CLUSTER_KEY: {error}") from None
    return secret
