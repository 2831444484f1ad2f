"""Gemma 3's text model: norms around each block, and local layers with a rotation of their own."""

import math
import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from samebits.backends.program import Activation, Gains, Program, Value
from samebits.models.family import HEAD_NAME, Family, TanhGelu
from samebits.models.llama import LayerType, Llama, slides
from samebits.models.rotary import Rotary

_TEXT_MODEL_PREFIX = re.compile(r"(model\.){0,2}language_model\.(model\.){0,2}")


class Gemma3(Llama):
    # Published configurations leave out whatever has these values.
    vocab_size: PositiveInt = 262_208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    layer_types: list[LayerType] | None = None
    local_rope_parameters: Rotary
    hidden_activation: TanhGelu = "gelu_pytorch_tanh"
    attn_logit_softcapping: Literal[None] = None
    final_logit_softcapping: Literal[None] = None
    use_bidirectional_attention: Literal[False, None] = False

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        given = config.get("rope_parameters") or {}
        if not isinstance(given, dict) or given.keys() - {"full_attention", "sliding_attention"}:
            raise ValueError("rope_parameters: must hold only full_attention and sliding_attention")
        theta, local_theta = config.get("rope_theta") or 1e6, config.get("rope_local_base_freq") or 1e4
        # For rotary parameters by layer type, transformers reads neither `truncate` nor the top-level
        # `original_max_position_embeddings`. Without `full_attention`, it reads no legacy `type` either.
        base, fixed = config | {"original_max_position_embeddings": None}, {"truncate": True}
        full = given.get("full_attention") or {"rope_type": "default"}, config.get("rope_scaling")
        local = given.get("sliding_attention")
        return config | {
            "rope_parameters": cls.merge_rotary(base, theta, *full, fixed),
            "local_rope_parameters": cls.merge_rotary(base, local_theta, local, fixed),
            "hidden_act": "silu",  # Some configurations have this field too, but the model ignores it.
        }

    def layer(self, program: Program, x: Value, index: int) -> Value:
        name = f"model.layers.{index}"
        attended = self.attend(program, program.norm(x, self.gains(f"{name}.input_layernorm")), index)
        change = program.linear(attended, self.projection(f"{name}.self_attn.o", x.width, attended.width))
        x = program.add_norm(x, change, self.gains(f"{name}.post_attention_layernorm"))
        normed = program.norm(x, self.gains(f"{name}.pre_feedforward_layernorm"))
        gated = self.gate(program, normed, f"{name}.mlp", Activation.GELU)
        change = program.linear(gated, self.projection(f"{name}.mlp.down", x.width, gated.width))
        return program.add_norm(x, change, self.gains(f"{name}.post_feedforward_layernorm"))

    def gains(self, name: str, width: int | None = None) -> Gains:
        return replace(super().gains(name, width), offset=1.0)

    def has_bias(self, name: str) -> bool:
        return self.attention_bias and ".self_attn." in name

    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size)

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def head_norms(self, name: str) -> tuple[Gains, Gains]:
        size = self.heads().size
        return self.gains(f"{name}.q_norm", size), self.gains(f"{name}.k_norm", size)

    def is_local(self, index: int) -> bool:
        if self.layer_types:
            return slides(self.layer_types, index)
        return (index + 1) % self.sliding_window_pattern != 0

    def rotary(self, index: int) -> Rotary:
        return self.local_rope_parameters if self.is_local(index) else self.rope_parameters

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.is_local(index) else None


class Gemma3WithVision(Family):
    """Only its text model is read."""

    text_config: Gemma3 = Field(default_factory=lambda: Gemma3.model_validate({}))
    tie_word_embeddings: bool = True

    @field_validator("tie_word_embeddings", mode="before")
    @classmethod
    def _replace_null(cls, is_tied: object) -> object:
        return False if is_tied is None else is_tied

    def record(self) -> Program:
        return self.text_config.copy_with_tie(self.tie_word_embeddings).record()

    def normalize_name(self, name: str) -> str | None:
        if name in (HEAD_NAME, f"model.{HEAD_NAME}", f"language_model.{HEAD_NAME}"):
            return HEAD_NAME
        prefix = _TEXT_MODEL_PREFIX.match(name)
        return f"model.{name[prefix.end() :]}" if prefix else None
