"""Qwen3-MoE: Qwen3 with a mixture of experts in some layers, usually all."""

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from samebits.backends.program import Program, Value, Weight
from samebits.models.experts import Experts
from samebits.models.naming import Place
from samebits.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def experts(self) -> Experts:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return Experts("mlp", ("gate_proj", "up_proj", "down_proj"), *sizes, self.norm_topk_prob)

    def add_mlp(self, program: Program, residual: Value, x: Value, index: int) -> Value:
        is_dense = not self.num_experts or index in (self.mlp_only_layers or ())
        if is_dense or (index + 1) % self.decoder_sparse_step:
            return super().add_mlp(program, residual, x, index)
        return self.experts().add(program, residual, x, index)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def places(self, weight: Weight) -> list[Place]:
        return self.experts().places(weight)
