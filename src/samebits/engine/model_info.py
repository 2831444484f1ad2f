"""What a request needs to know about the model being served."""

from dataclasses import dataclass
from typing import Any

from samebits.config import Settings
from samebits.core.geometry import Geometry
from samebits.errors import InvalidRequestError
from samebits.identity import Identity
from samebits.text.tokenizer import Tokenizer
from samebits.transfer.exchange import Exchange


@dataclass(frozen=True)
class ModelInfo:
    settings: Settings  # With every default that depends on the model or the machine filled in.
    vocab_size: int
    max_seq_len: int
    geometry: Geometry
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    tokenizer: Tokenizer | None
    identity: Identity
    exchange: Exchange | None

    @property
    def fingerprint(self) -> str:
        return self.identity.fingerprint

    def need_tokenizer(self, param: str) -> Tokenizer:
        if not self.tokenizer:
            raise InvalidRequestError(f"{param}: needs the tokenizer, and skip_tokenizer_init is set", param)
        return self.tokenizer

    def check_ids(self, ids: list[int], param: str) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise InvalidRequestError(f"{param}: token ids must be from 0 to {self.vocab_size - 1}", param)
        return ids
