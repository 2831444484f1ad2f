"""A trainer's tensor as a source of weights."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits.backends.program import Weight
from samebits.errors import StartupError
from samebits.models.naming import check_shape


class InMemory:
    """One NumPy array, or one PyTorch tensor on any device."""

    def __init__(self, name: str, tensor: Any) -> None:
        torch = sys.modules.get("torch")  # Whoever has one of its tensors has imported it.
        if not isinstance(tensor, (np.ndarray, torch.Tensor) if torch else np.ndarray):
            raise StartupError(f"{name} is a {type(tensor).__name__}, and no NumPy array or PyTorch tensor")
        self._type = str(tensor.dtype).removeprefix("torch.")
        if self._type not in ("bfloat16", "float16", "float32", "float64"):
            raise StartupError(
                f"{name} holds {self._type}, and not floating-point numbers of 16 bits or more"
            )
        if torch and isinstance(tensor, torch.Tensor):
            try:
                tensor = tensor.detach().cpu()
                tensor = (tensor.view(torch.uint16) if self._type == "bfloat16" else tensor).numpy()
            except (RuntimeError, TypeError) as error:  # It is sparse, sharded, or on the meta device.
                raise StartupError(f"{name} cannot be read as one array: {error}") from None
        self._name, self._values = name, tensor.view(np.uint16) if self._type == "bfloat16" else tensor

    def __iter__(self) -> Iterator[str]:
        return iter([self._name])

    def check(self, weight: Weight) -> None:
        check_shape(weight, self._values.shape)

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self._values[start:stop])
