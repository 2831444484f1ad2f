"""Bans that depend on the tokens before. They run as logits processors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class BanPhrases:
    """The last token of a phrase may not follow the others."""

    phrases: tuple[list[int], ...]

    def __call__(self, _: int, logits: Any, token_ids: list[list[int]], *unused: None) -> None:
        (tokens,) = token_ids
        logits[[last for *start, last in self.phrases if tokens[-len(start) :] == start]] = -math.inf


@dataclass(frozen=True)
class BanRepeats:
    """No run of this many tokens may occur twice, in prompt and output together."""

    size: int

    def __call__(self, _: int, logits: Any, token_ids: list[list[int]], *unused: None) -> None:
        tokens = np.array(token_ids[0])
        ends = np.arange(self.size - 1, len(tokens))
        for back in range(1, min(self.size, len(tokens))):
            ends = ends[tokens[ends - back] == tokens[-back]]
        logits[tokens[ends]] = -math.inf
