"""Qwen2 and 2.5: Llama with biases on queries, keys and values, and perhaps a window in later layers."""

from pydantic import NonNegativeInt, PositiveInt

from samebits.models.llama import LayerType, Llama, slides


class Qwen2(Llama):
    vocab_size: PositiveInt = 151_936
    intermediate_size: PositiveInt = 22_016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # Despite its name, the first layer that has a window.
    layer_types: list[LayerType] | None = None

    def has_bias(self, name: str) -> bool:
        return name.endswith((".q", ".k", ".v"))

    def window(self, index: int) -> int | None:
        is_sliding = slides(self.layer_types, index) if self.layer_types else index >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and is_sliding else None
