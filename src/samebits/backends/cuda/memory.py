"""The device memory of one program: its weights, laid out for the products, and its activations."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch

from samebits.backends.lending import Part
from samebits.backends.program import Value, Weight
from samebits.backends.records import round_up
from samebits.errors import ConflictError

ROW_UNIT = 64  # Rows are padded to a multiple of this, so that each starts on a cache line.

# Groups are stacked. Within one, the tensors' rows alternate.
type Stack = tuple[tuple[Weight, ...], ...]


class Memory:
    """On PyTorch's `meta` device it only counts."""

    def __init__(self, device: torch.device, dtype: str, max_rows: int) -> None:
        self._device, self.max_rows = device, max_rows
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._tensors: dict[tuple[Hashable, tuple[int, ...]], torch.Tensor] = {}
        self._constants: dict[tuple[float, ...], torch.Tensor] = {}
        self._parked: dict[Hashable, torch.Tensor] = {}
        self._homes: defaultdict[Weight, dict[Stack, torch.Tensor]] = defaultdict(dict)

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def zeros(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The same key and shape give the same tensor."""
        if (key, shape) not in self._tensors:
            self._tensors[key, shape] = torch.zeros(shape, dtype=dtype, device=self._device)
        return self._tensors[key, shape]

    def constant(self, values: tuple[float, ...]) -> torch.Tensor:
        return self._constants.setdefault(
            values, torch.tensor(values, dtype=torch.float32, device=self._device)
        )

    def rows(self, key: Hashable, num_rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        return self.zeros(key, (num_rows, round_up(width, ROW_UNIT)), dtype)[:, :width]

    def value(self, value: Value) -> torch.Tensor:
        dtype = torch.float32 if value.role in ("residual", "projected") else self.dtype
        return self.rows(value, self.max_rows, value.width, dtype)

    def weights(self, stack: Stack) -> torch.Tensor:
        """Matrices are in the run's dtype, and vectors in fp32."""
        sizes = [sum(weight.shape[0] for weight in group) for group in stack]
        shape = stack[0][0].shape
        if len(shape) == 1:
            whole = self.zeros(stack, (sum(sizes),), torch.float32)
        else:
            whole = self.rows(stack, sum(sizes), shape[1], self.dtype)
        for group, part in zip(stack, whole.split(sizes), strict=True):
            for index, weight in enumerate(group):
                self._homes[weight][stack] = part[index :: len(group)]
        return whole

    def weight(self, weight: Weight | None) -> torch.Tensor | None:
        return weight and self.weights(((weight,),))

    def put(self, weight: Weight, start: int, rows: np.ndarray) -> None:
        values = torch.from_numpy(rows).view(self.dtype)
        for home in self._homes[weight].values():
            home[start : start + len(rows)].copy_(values)

    def release(self, part: Part, keep: bool) -> None:
        """Tensors and their views stay, with no storage behind them."""
        for key, tensor in self._tensors_of(part):
            if keep and part == "weights":
                self._parked[key] = tensor.to("cpu", copy=True)
            tensor.untyped_storage().resize_(0)

    def restore(self, part: Part) -> None:
        for _, tensor in self._tensors_of(part):
            try:
                tensor.untyped_storage().resize_(tensor.nbytes)
            except torch.OutOfMemoryError:
                for _, other in self._tensors_of(part):
                    other.untyped_storage().resize_(0)
                needed = sum(other.nbytes for _, other in self._tensors_of(part)) / 2**30
                raise ConflictError(f"the GPU lacks the {needed:.1f} GiB that {part} had") from None
        for key, tensor in self._tensors_of(part):
            tensor.copy_(self._parked.pop(key)) if key in self._parked else tensor.zero_()

    def _tensors_of(self, part: Part) -> list[tuple[Hashable, torch.Tensor]]:
        """Activations go with the KV."""
        stacks = {stack for homes in self._homes.values() for stack in homes}
        return [pair for pair in self._tensors.items() if (pair[0][0] in stacks) == (part == "weights")]
