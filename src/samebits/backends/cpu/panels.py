"""One matrix as the tile reads it: panels of 64 outputs, each a run of words along the inputs."""

from typing import NamedTuple

import numpy as np

from samebits.backends.cpu.layout import LANES, OP, PANEL, SEGMENT_HEADER, WORD_BYTES
from samebits.backends.cpu.library import Library
from samebits.backends.records import round_up
from samebits.backends.tensors import STORAGE

LONGEST_SEGMENT = 4  # In runs of 64 inputs. Longer ones would be faster, and less exact.


class Form(NamedTuple):
    """The words of a panel: bases if it can be squeezed, and then `depth`. In int8, segments of `depth`."""

    depth: int
    base_words: int = 0
    segments: int = 0

    @classmethod
    def of(cls, num_inputs: int, dtype: str, is_int8: bool) -> Form:
        if is_int8:
            runs = round_up(num_inputs, 4 * LANES) // (4 * LANES)
            length = max(length for length in range(1, LONGEST_SEGMENT + 1) if runs % length == 0)
            return cls(length * LANES, segments=runs // length)
        depth = round_up(num_inputs * STORAGE[dtype].itemsize, 4) // 4
        return cls(depth, round_up(2 * depth, WORD_BYTES) // WORD_BYTES if dtype == "bfloat16" else 0)

    @property
    def num_words(self) -> int:
        return self.segments * (1 + self.depth) or self.base_words + self.depth

    @property
    def row_words(self) -> int:
        """Of a row of activations in int8."""
        return self.segments * (SEGMENT_HEADER + self.depth)


class Panels:
    def __init__(self, form: Form, words: np.ndarray, bias: np.ndarray, library: Library) -> None:
        """`words` is [panel][word][64]."""
        self.form, self.words, self.bias, self._library = form, words, bias, library

    def put(self, columns: np.ndarray, start: int, rows: np.ndarray) -> None:
        """Transpose rows into columns, a panel at a time so that the work stays in cache."""
        columns, words = columns[start : start + len(rows)], self._as_words(rows)
        firsts = [0, *np.flatnonzero(np.diff(columns // PANEL)) + 1]
        for first, stop in zip(firsts, [*firsts[1:], len(rows)], strict=True):
            panel, column = divmod(columns[first], PANEL)
            self.words[panel, self.form.base_words :, column : column + stop - first] = words[first:stop].T

    def squeeze(self) -> None:
        """After the last `put`."""
        for panel in self._addresses() if self.form.base_words else ():
            self._library.squeeze_panel(panel, self.words.strides[0], self.form.depth, 0)

    def copy_from(self, other: Panels) -> None:
        """Ready for `put` again."""
        self.bias[:] = other.bias
        if not self.form.base_words:
            self.words[:] = other.words
            return
        for source, target in zip(other._addresses(), self._addresses(), strict=True):
            self._library.expand_panel(source, self.words.strides[0], self.form.depth, target)

    def _addresses(self) -> range:
        return range(
            self.words.ctypes.data, self.words.ctypes.data + self.words.nbytes, self.words.strides[0]
        )

    def _as_words(self, rows: np.ndarray) -> np.ndarray:
        form = self.form
        width = 4 * form.depth * form.segments or 4 * form.depth // rows.itemsize
        if width > rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, width - rows.shape[1])))
        return self._quantize(np.ascontiguousarray(rows)) if form.segments else rows.view(np.uint32)

    def _quantize(self, rows: np.ndarray) -> np.ndarray:
        form, op = self.form, np.zeros(1, OP)
        segments = np.empty((len(rows), form.segments, SEGMENT_HEADER + form.depth), np.uint32)
        scratch = np.empty(4 * form.depth, np.float32)
        op[["source", "source_stride", "depth"]] = rows.ctypes.data, rows.shape[1], form.depth
        op[["target", "target_stride", "segments"]] = segments.ctypes.data, form.row_words, form.segments
        self._library.quantize_weights(op.ctypes.data, len(rows), scratch.ctypes.data, 0)
        # Weights are the unsigned side, and need no correction.
        segments[:, :, SEGMENT_HEADER:] ^= 0x8080_8080
        return segments[:, :, 1:].reshape(len(rows), -1)
