"""The rolling hash of a sequence's token ids, which keys the sampling noise of its next token.

It makes one seed give independent samples for different prompts. It depends on the ids alone, so it
does not matter where the prompt ends and the output begins.
"""

from collections.abc import Iterable

HASH_MULTIPLIER = 0x5851F42D4C957F2D
HASH_MASK = 2**63 - 1  # The hash fits a signed 64-bit field.


def hash_tokens(token_ids: Iterable[int], prefix_hash: int = 0) -> int:
    """Extend `prefix_hash` by `token_ids`. The sampling kernels do the same for a token that is fed back."""
    for token_id in token_ids:
        prefix_hash = (prefix_hash * HASH_MULTIPLIER + token_id + 1) & HASH_MASK
        prefix_hash ^= prefix_hash >> 31  # A plain polynomial modulo 2**63 collides on Thue-Morse sequences.
    return prefix_hash
