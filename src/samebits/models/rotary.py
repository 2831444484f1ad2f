"""Rotary frequencies, from either of the forms in which a `config.json` gives them."""

import contextlib
import functools
import math
from decimal import Context, Decimal
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, model_validator

# Decimal's power and logarithm are the same on every platform, which libm's are not.
_EXACT = Context(prec=30)


class Rotary(BaseModel, frozen=True):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float = Field(gt=1, allow_inf_nan=False)
    partial_rotary_factor: float = Field(1.0, ge=1, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveFloat
    # Of llama3.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # Of YaRN.
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rope_type != "default" and not self.factor:
            raise ValueError(f"the rotary type {self.rope_type} needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

    @property
    def stretch(self) -> float:
        return self.factor or 1.0

    def frequencies(self, head_size: int) -> tuple[float, ...]:
        plain = _plain_frequencies(self.rope_theta, head_size)
        kept = self._shares_kept(plain)
        return tuple(f * share + f / self.stretch * (1 - share) for f, share in zip(plain, kept, strict=True))

    def score_scale(self) -> float:
        """YaRN lengthens queries and keys alike, so scores grow by the square."""
        if self.rope_type != "yarn":
            return 1.0
        length = self._yarn_length(1)
        if self.mscale and self.mscale_all_dim:
            length = self._yarn_length(self.mscale) / self._yarn_length(self.mscale_all_dim)
        length = self.attention_factor or length
        return length * length

    def reach(self, max_positions: int) -> int:
        """People add YaRN to a configuration to lengthen its context, and leave the old limit there."""
        stretched = int(self.original_max_position_embeddings * self.stretch)
        return max(max_positions, stretched) if self.rope_type == "yarn" else max_positions

    def _shares_kept(self, plain: tuple[float, ...]) -> list[float]:
        """Waves that turn often within the original context keep their frequency. Others are stretched."""
        if self.rope_type == "llama3":
            turns = (self.original_max_position_embeddings * frequency / math.tau for frequency in plain)
            return [_ramp(count, self.low_freq_factor, self.high_freq_factor) for count in turns]
        if self.rope_type == "yarn":
            first, last = self._yarn_blend(len(plain))
            return [1 - _ramp(pair, first, last) for pair in range(len(plain))]
        return [float(self.rope_type == "default")] * len(plain)

    def _yarn_blend(self, num_pairs: int) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times within the original context."""
        first, last = (
            num_pairs
            * _log(self.original_max_position_embeddings / (turns * math.tau))
            / _log(self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * num_pairs - 1)
        return first, last + 0.001 if last == first else last

    def _yarn_length(self, strength: float) -> float:
        return 1 + 0.1 * strength * _log(max(self.stretch, 1))


@functools.cache
def _plain_frequencies(theta: float, head_size: int) -> tuple[float, ...]:
    # The roundings to fp32 are those with which models are trained.
    exponents = (Decimal(float(np.float32(2 * pair / head_size))) for pair in range(head_size // 2))
    return tuple(float(1 / np.float32(_EXACT.power(Decimal(theta), exponent))) for exponent in exponents)


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))


def _ramp(x: float, start: float, end: float) -> float:
    return min(max((x - start) / (end - start), 0.0), 1.0)


class RotaryConfig(BaseModel):
    default_theta: ClassVar[float] = 10_000.0
    rope_parameters: Rotary

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, config: Any) -> Any:
        return cls.normalize(config) if isinstance(config, dict) else config

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Bring the older form of the fields into the newer."""
        given = config.get("rope_scaling") or config.get("rope_parameters")
        theta = config.get("rope_theta") or cls.default_theta
        fields = cls.merge_rotary(config, theta, given)
        if fields["rope_type"] == "dynamic":  # It scales only past max_position_embeddings, the limit here.
            fields["rope_type"] = "default"
        return config | {"rope_parameters": fields}

    @classmethod
    def merge_rotary(cls, config: dict[str, Any], theta: object, *parts: object) -> dict[str, Any]:
        """The fields of a `Rotary`. Later parts override earlier ones, and `config` fills the gaps."""
        original, limit = "original_max_position_embeddings", "max_position_embeddings"
        max_positions = config.get(limit, cls.model_fields[limit].default)
        fields = {"rope_theta": theta, original: max_positions}
        fields["partial_rotary_factor"] = config.get("partial_rotary_factor") or 1
        for part in filter(None, parts):
            if not isinstance(part, dict) or any(isinstance(value, dict) for value in part.values()):
                raise ValueError("rope_parameters: must be an object of plain values")
            fields |= part
        fields.setdefault("rope_type", fields.get("type", "default"))
        fields[original] = config.get(original) or fields[original]
        if fields["rope_type"] == "yarn" and fields.get("factor", 0) is None:
            with contextlib.suppress(TypeError, ZeroDivisionError):  # Validation then names the bad field.
                fields["factor"] = max_positions / fields[original]
        return fields
