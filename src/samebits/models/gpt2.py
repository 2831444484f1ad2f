"""GPT-2: learned positions, centered norms, and biases everywhere."""

import math
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from samebits.backends.program import Activation, Gains, Heads, Program, Projection, Value, Weight
from samebits.errors import StartupError
from samebits.models.family import HEAD_NAME, Family, TanhGelu
from samebits.models.naming import Place


class Gpt2(Family):
    vocab_size: PositiveInt = 50_257
    n_positions: PositiveInt = Field(
        1024, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_embd: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_layer: PositiveInt = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_inner: PositiveInt | None = None
    activation_function: TanhGelu = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    def record(self) -> Program:
        if self.n_embd % (2 * self.n_head):
            raise StartupError("config.json: n_embd must divide into n_head heads of an even size")
        program = Program(self.vocab_size, self.n_positions)
        table = Weight("wte.weight", (self.vocab_size, self.n_embd))
        x = program.embed(table, positions=Weight("wpe.weight", (self.n_positions, self.n_embd)))
        for index in range(self.n_layer):
            x = self.layer(program, x, index)
        head = table if self.tie_word_embeddings else Weight(HEAD_NAME, table.shape)
        program.head(self.norm(program, x, "ln_f"), head)
        return program

    def layer(self, program: Program, x: Value, index: int) -> Value:
        name, hidden, inner = f"h.{index}", self.n_embd, self.n_inner or 4 * self.n_embd
        heads = Heads(self.n_head, self.n_head, hidden // self.n_head)
        no_rotation = (0.0,) * (heads.size // 2)
        normed = self.norm(program, x, f"{name}.ln_1")
        qkv = program.linear(normed, _projection(f"{name}.attn.c_attn", 3 * hidden, hidden))
        attended = program.attention(qkv, heads, no_rotation, self.score_scale(heads, index), window=None)
        x = program.add_linear(x, attended, _projection(f"{name}.attn.c_proj", hidden, hidden))
        normed, up = self.norm(program, x, f"{name}.ln_2"), _projection(f"{name}.mlp.c_fc", inner, hidden)
        activated = program.activated_linear(normed, up, Activation.GELU)
        return program.add_linear(x, activated, _projection(f"{name}.mlp.c_proj", hidden, inner))

    def norm(self, program: Program, x: Value, name: str) -> Value:
        weight, bias = Weight(f"{name}.weight", (x.width,)), Weight(f"{name}.bias", (x.width,))
        return program.norm(x, Gains(weight, self.layer_norm_epsilon, bias=bias), centered=True)

    def score_scale(self, heads: Heads, index: int) -> float:
        scale = 1 / math.sqrt(heads.size) if self.scale_attn_weights else 1.0
        return scale / (index + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def normalize_name(self, name: str) -> str | None:
        return name.removeprefix("transformer.").removeprefix("transformer.")

    def places(self, weight: Weight) -> list[Place]:
        """The layers' matrices are stored as [inputs, outputs]."""
        transposed = weight.name.startswith("h.") and len(weight.shape) == 2
        shape = weight.shape[::-1] if transposed else weight.shape
        return [Place(Weight(weight.name, shape), transposed)]


def _projection(name: str, outputs: int, inputs: int) -> Projection:
    return Projection(Weight(f"{name}.weight", (outputs, inputs)), Weight(f"{name}.bias", (outputs,)))
