"""Brings tensors to a runner, at start-up and in an update, and names them by their digests."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from samebits.backends.device import ModelRunner
from samebits.backends.program import Weight
from samebits.backends.tensors import TensorSource, is_finite, read_slabs
from samebits.errors import StartupError


class Loader:
    def __init__(self, runner: ModelRunner, dtype: str, num_threads: int) -> None:
        self.runner, self.dtype, self._num_threads = runner, dtype, num_threads

    def stage(
        self, source: TensorSource, weights: Iterable[Weight], only_finite: bool = False
    ) -> dict[str, str]:
        """Return each one's digest in the run's dtype, which no sharding or stored type changes."""

        def stage_one(weight: Weight) -> tuple[str, str]:
            def put(start: int, rows: np.ndarray) -> None:
                if only_finite and not is_finite(rows):
                    raise StartupError(f"{weight.name} holds NaN or infinity, as {self.dtype}")
                self.runner.stage(weight, start, rows)

            return weight.name, self.digest(source, weight, put)

        weights = list(weights)
        for weight in weights:
            source.check(weight)
        with ThreadPoolExecutor(self._num_threads) as pool:
            return dict(pool.map(stage_one, weights))

    def digest(
        self, source: TensorSource, weight: Weight, put: Callable[[int, np.ndarray], None] = lambda *_: None
    ) -> str:
        source.check(weight)
        digest = xxhash.xxh3_128()
        for start, rows in read_slabs(source, weight, self.dtype):
            digest.update(rows.data)
            put(start, rows)
        return digest.hexdigest()
