"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import ClassVar

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from samebits.backends.program import Program, Value, Weight
from samebits.models.experts import Experts
from samebits.models.mistral import Mistral
from samebits.models.naming import Place


class Mixtral(Mistral):
    default_theta: ClassVar[float] = 1e6
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts: PositiveInt = Field(8, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 2

    def experts(self) -> Experts:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return Experts("block_sparse_moe", ("w1", "w3", "w2"), *sizes, renormalize=True)

    def add_mlp(self, program: Program, residual: Value, x: Value, index: int) -> Value:
        return self.experts().add(program, residual, x, index)

    def window(self, index: int) -> int | None:
        return self.sliding_window  # Mixtral does not read layer_types.

    def normalize_name(self, name: str) -> str | None:
        return super().normalize_name(name.replace(".mlp.", ".block_sparse_moe."))

    def places(self, weight: Weight) -> list[Place]:
        return self.experts().places(weight)
