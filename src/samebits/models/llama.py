"""Llama 2 and 3. Most other families are this one with a few methods replaced."""

import math
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from samebits.backends.program import Activation, Gains, Heads, Program, Projection, Value, Weight
from samebits.errors import StartupError
from samebits.models.family import HEAD_NAME, Family
from samebits.models.rotary import Rotary, RotaryConfig

LayerType = Literal["full_attention", "sliding_attention", "attention"]  # The last is the first's old name.


class Llama(RotaryConfig, Family):
    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11_008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    def record(self) -> Program:
        program = Program(self.vocab_size, self.rope_parameters.reach(self.max_position_embeddings))
        table = Weight("model.embed_tokens.weight", (self.vocab_size, self.hidden_size))
        x = program.embed(table, self.embedding_scale())
        for index in range(self.num_hidden_layers):
            x = self.layer(program, x, index)
        head = table if self.tie_word_embeddings else Weight(HEAD_NAME, table.shape)
        program.head(program.norm(x, self.gains("model.norm")), head)
        return program

    def layer(self, program: Program, x: Value, index: int) -> Value:
        name = f"model.layers.{index}"
        attended = self.attend(program, program.norm(x, self.gains(f"{name}.input_layernorm")), index)
        x = program.add_linear(x, attended, self.projection(f"{name}.self_attn.o", x.width, attended.width))
        normed = program.norm(x, self.gains(f"{name}.post_attention_layernorm"))
        return self.add_mlp(program, x, normed, index)

    def attend(self, program: Program, x: Value, index: int) -> Value:
        name, heads, rotary = f"model.layers.{index}.self_attn", self.heads(), self.rotary(index)
        qkv = program.linear(
            x,
            self.projection(f"{name}.q", heads.num_query * heads.size, x.width),
            self.projection(f"{name}.k", heads.num_kv * heads.size, x.width),
            self.projection(f"{name}.v", heads.num_kv * heads.size, x.width),
        )
        frequencies = rotary.frequencies(heads.size)
        scale = self.score_scale() * rotary.score_scale()
        return program.attention(qkv, heads, frequencies, scale, self.window(index), self.head_norms(name))

    def add_mlp(self, program: Program, residual: Value, x: Value, index: int) -> Value:
        name = f"model.layers.{index}.mlp"
        gated = self.gate(program, x, name, Activation.SILU)
        return program.add_linear(residual, gated, self.projection(f"{name}.down", x.width, gated.width))

    def gate(self, program: Program, x: Value, name: str, activation: Activation) -> Value:
        shape = self.intermediate_size, x.width
        gate, up = self.projection(f"{name}.gate", *shape), self.projection(f"{name}.up", *shape)
        return program.gated_linear(x, gate, up, activation)

    def projection(self, name: str, outputs: int, inputs: int) -> Projection:
        bias = Weight(f"{name}_proj.bias", (outputs,)) if self.has_bias(name) else None
        return Projection(Weight(f"{name}_proj.weight", (outputs, inputs)), bias)

    def gains(self, name: str, width: int | None = None) -> Gains:
        return Gains(Weight(f"{name}.weight", (width or self.hidden_size,)), self.rms_norm_eps)

    def heads(self) -> Heads:
        count = self.num_attention_heads
        heads = Heads(count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count)
        if count % heads.num_kv or heads.size % 2 or not heads.size:
            raise StartupError("config.json: heads must have an even size and share KV heads equally")
        return heads

    def has_bias(self, name: str) -> bool:
        return self.mlp_bias if ".mlp." in name else self.attention_bias

    def embedding_scale(self) -> float:
        return 1.0

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.heads().size)

    def head_norms(self, name: str) -> tuple[Gains, Gains] | None:
        return None

    def rotary(self, index: int) -> Rotary:
        return self.rope_parameters

    def window(self, index: int) -> int | None:
        return None


def slides(layer_types: list[LayerType], index: int) -> bool:
    if index >= len(layer_types):
        raise StartupError(f"config.json: layer_types has no entry for layer {index}")
    return layer_types[index] == "sliding_attention"
