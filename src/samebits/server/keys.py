"""The bearer keys that a server takes."""

import hashlib
import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from samebits.errors import StartupError


@dataclass(frozen=True)
class Keys:
    api: str | None = field(default=None, repr=False)  # Without one, anyone may generate.
    admin: str | None = field(default=None, repr=False)  # Without one, the controls are off.
    cluster: str | None = field(default=None, repr=False)  # What a router shows in place of either.

    def __post_init__(self) -> None:
        if "" in (self.api, self.admin):
            raise StartupError(f"--{'api' if self.api == '' else 'admin'}_key is empty")
        if self.api and self.api == self.admin:
            raise StartupError(
                "--admin_key must differ from --api_key, or every client could change the weights"
            )


def is_among(given: str, keys: Iterable[str | None]) -> bool:
    """Digests are compared, so that the time does not tell even the length of a key."""
    digest = hashlib.sha256(given.encode("latin-1")).digest()
    return any(hmac.compare_digest(digest, hashlib.sha256(os.fsencode(key)).digest()) for key in keys if key)
