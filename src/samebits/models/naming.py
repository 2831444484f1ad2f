"""Finds a program's weights among a checkpoint's tensors, however those are named and arranged."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from samebits.backends.program import Weight
from samebits.backends.tensors import TensorSource, convert
from samebits.errors import StartupError

# Buffers that follow from the configuration, and the parts of a checkpoint that are not its text model.
IGNORED_NAMES = re.compile(r"\.inv_freq$|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.")


class MissingTensorError(StartupError):
    """The checkpoint has no tensor for one of the program's weights."""


class NamedTensors(TensorSource, Protocol):
    def __iter__(self) -> Iterator[str]: ...


def check_shape(weight: Weight, shape: tuple[int, ...]) -> None:
    if shape != weight.shape:
        raise StartupError(f"{weight.name} has the shape {shape}, but config.json implies {weight.shape}")


class Place(NamedTuple):
    """A stored tensor, and how to get a weight out of it."""

    tensor: Weight
    transposed: bool = False
    matrix: int | None = None  # Which one, if the tensor is a stack of them.
    first_row: int = 0  # Within that matrix.


class TensorNaming(Protocol):
    def normalize_name(self, name: str) -> str | None: ...

    def places(self, weight: Weight) -> list[Place]: ...


class Translated:
    """A source of a program's weights. Several threads may use it."""

    def __init__(
        self, stored: NamedTensors, naming: TensorNaming, substitutes: dict[Weight, Weight] | None = None
    ) -> None:
        """`substitutes` maps a weight to the one to read if it is not stored."""
        self._stored, self._naming, self._substitutes = stored, naming, substitutes or {}
        self._stored_names: defaultdict[str | None, list[str]] = defaultdict(list)
        for name in stored:
            self._stored_names[naming.normalize_name(name)].append(name)
        self._locations: dict[Weight, list[Place]] = {}
        self._being_read: dict[Weight, np.ndarray] = {}

    def __contains__(self, weight: Weight) -> bool:
        return bool(self._locate(weight))

    def _locate(self, weight: Weight) -> list[Place]:
        """Every stored copy of the weight, under its stored name."""
        if weight not in self._locations:
            locations = [
                location._replace(tensor=Weight(name, location.tensor.shape))
                for location in self._naming.places(weight)
                for name in self._stored_names.get(location.tensor.name, ())
            ]
            if not locations and weight in self._substitutes:
                locations = self._locate(self._substitutes[weight])
            self._locations[weight] = locations
        return self._locations[weight]

    def list_unused_names(self, weights: Iterable[Weight]) -> list[str]:
        used = {location.tensor.name for weight in weights for location in self._locate(weight)}
        return [name for name in self._stored if name not in used and not IGNORED_NAMES.search(name)]

    def require(self, weights: list[Weight]) -> None:
        """Raise MissingTensorError unless all are stored. transformers would initialize those randomly."""
        if missing := [weight.name for weight in weights if weight not in self]:
            more = f" and {len(missing) - 1} more" * (len(missing) > 1)
            unused = itertools.islice(self.list_unused_names(weights), 1000)  # Bounds the search time.
            nearest = difflib.get_close_matches(missing[0], unused, 1)
            hint = "".join(f"; the nearest name that it has is {name[:200]}" for name in nearest)
            raise MissingTensorError(f"the checkpoint lacks the tensor {missing[0]}{more}{hint}")

    def check(self, weight: Weight) -> None:
        self.require([weight])
        first, *duplicates = locations = self._locate(weight)
        for location in locations:
            self._stored.check(location.tensor)
        for other in duplicates:
            first_values, other_values = (
                convert(self._read_whole(each)[: weight.shape[0]], "float32") for each in (first, other)
            )
            if not np.array_equal(first_values, other_values):
                raise StartupError(f"{first.tensor.name} and {other.tensor.name} name one weight, and differ")

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        location = self._locate(weight)[0]
        if location.matrix is None and not location.transposed:
            return self._stored.read(location.tensor, start, stop)
        # Its rows cannot be read apart, so the matrix is kept until its last ones have been asked for.
        whole = self._being_read.pop(weight, None)
        if whole is None:
            whole = self._read_whole(location)
        if stop < weight.shape[0]:
            self._being_read[weight] = whole
        return np.ascontiguousarray(whole[start:stop])

    def _read_whole(self, location: Place) -> np.ndarray:
        if location.matrix is None:
            whole = self._stored.read(location.tensor, 0, location.tensor.shape[0])
        else:
            whole = self._stored.read(location.tensor, location.matrix, location.matrix + 1)[0]
        return (whole.T if location.transposed else whole)[location.first_row :]
