"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from pydantic import PositiveInt

from samebits.backends.program import Gains
from samebits.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128

    def has_bias(self, name: str) -> bool:
        return self.attention_bias and ".self_attn." in name

    def head_norms(self, name: str) -> tuple[Gains, Gains]:
        size = self.heads().size
        return self.gains(f"{name}.q_norm", size), self.gains(f"{name}.k_norm", size)
