"""The fingerprint: a hash of the canonical JSON of everything that can change a token or a logprob bit.

Only literal keys and plain values enter it, so renaming a class or a field leaves it unchanged.
"""

import hashlib
import json
from typing import Any

# Increment this when the serialization of existing components changes.
FINGERPRINT_FORMAT_VERSION = 1


def digest_of(value: Any) -> str:
    """Hash JSON data, whatever the order of its keys. Any other type raises TypeError."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


class Identity:
    """The digest of each component of a fingerprint. Any thread may read it: an update edits no dict."""

    def __init__(self, components: dict[str, Any]) -> None:
        """`components["weights"]` maps each tensor's name to its digest.

        A component that is None does not enter the fingerprint, so adding an optional one changes none.
        """
        self.parts = {name: digest_of(component) for name, component in components.items()}
        self._hashed_names = [name for name, component in components.items() if component is not None]
        self.is_updated = False
        self._set_weights(components["weights"])

    def update_weights(self, tensors: dict[str, str]) -> None:
        self.is_updated = True  # First, since it excuses a difference in the weights.
        self._set_weights(tensors)

    def _set_weights(self, tensors: dict[str, str]) -> None:
        self.tensors = tensors
        self.parts = self.parts | {"weights": digest_of(tensors)}
        hashed_parts = {name: self.parts[name] for name in self._hashed_names}
        self.fingerprint = f"fp_{digest_of([FINGERPRINT_FORMAT_VERSION, hashed_parts])}"
