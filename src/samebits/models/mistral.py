"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from samebits.models.llama import LayerType, Llama, slides


class Mistral(Llama):
    intermediate_size: PositiveInt = 14_336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def has_bias(self, name: str) -> bool:
        return False

    def window(self, index: int) -> int | None:
        return self.sliding_window if not self.layer_types or slides(self.layer_types, index) else None
