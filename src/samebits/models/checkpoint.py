"""Sources of weights: safetensors files, or random numbers."""

import fcntl
import json
import logging
import math
import os
import signal
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from samebits.backends.program import Weight
from samebits.errors import StartupError
from samebits.models.files import ModelFiles
from samebits.models.naming import check_shape

logger = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model_fsdp.bin")
_TYPES: dict[str, np.dtype] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
WRITER_WAIT_SECONDS = 0.5


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    stamp: tuple[int, ...]


class Safetensors:
    """The tensors of some files. As in transformers, a later file overrides an earlier one."""

    def __init__(self, paths: list[Path], record_checksums: bool = False) -> None:
        """`record_checksums` is needed for `verify_unchanged`."""
        self._paths = paths
        self._tensors = {name: stored for path in paths for name, stored in _read_header(path).items()}
        self._checksums: list[tuple[_Stored, int, int, int]] | None = [] if record_checksums else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def check(self, weight: Weight) -> None:
        stored = self._tensors[weight.name]
        if stored.dtype not in _TYPES:
            raise StartupError(f"{weight.name} is stored as {stored.dtype}, not as {', '.join(_TYPES)}")
        check_shape(weight, stored.shape)

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        stored = self._tensors[weight.name]
        rows = _read_rows(stored, start, stop)
        if self._checksums is not None:
            self._checksums.append((stored, start, stop, xxhash.xxh3_128_intdigest(rows.data)))
        return rows

    def verify_unchanged(self) -> None:
        """Repeat every read and compare checksums, since a write through mmap need not change mtime."""
        assert self._checksums is not None
        if any(map(_is_open_for_writing, self._paths)):
            time.sleep(WRITER_WAIT_SECONDS)  # A writer that is between two writes must get to the next one.
        for stored, start, stop, checksum in self._checksums:
            if xxhash.xxh3_128_intdigest(_read_rows(stored, start, stop).data) != checksum:
                raise _make_changed_error(stored.path)


def _make_changed_error(path: Path) -> StartupError:
    return StartupError(f"{path} changed while it was being read")


def find_weight_files(files: ModelFiles, transformers_weights: object) -> list[Path]:
    """In the order of precedence of transformers: the file that config.json names, one file, an index."""
    if transformers_weights is not None:
        name = _check_file_name(transformers_weights, "config.json: transformers_weights")
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            raise StartupError(f"config.json: transformers_weights: {name} is no safetensors file or index")
    elif files.has_file(_INDEX) and not files.has_file(_SINGLE_FILE):
        name = _INDEX
    else:
        name = _SINGLE_FILE
        if files.has_file(_INDEX):
            logger.warning("%s has both %s and %s; ignoring the index", files.name, name, _INDEX)
        if not files.has_file(name) and (pickle_name := next(filter(files.has_file, _PICKLE_FILES), None)):
            problem = f"{files.name} has no {name}, and {pickle_name} is not loaded, since it uses pickle"
            raise StartupError(f"{problem}; save the model as safetensors, with save_pretrained")
    paths = files.require(name)
    if name.endswith(".safetensors"):
        return paths
    weight_map = files.json(name).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{name}: weight_map must map each tensor to a file")
    return files.require(*sorted({_check_file_name(shard, name) for shard in weight_map.values()}))


def _check_file_name(name: object, origin: str) -> str:
    if not isinstance(name, str) or os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == "..":
        raise StartupError(f"{origin}: {name!r:.200} is not a file inside the model's directory")
    return name


def _read_rows(stored: _Stored, start: int, stop: int) -> np.ndarray:
    dtype, row_size = _TYPES[stored.dtype], math.prod(stored.shape[1:])
    offset = stored.offset + start * row_size * dtype.itemsize
    try:
        values = np.fromfile(stored.path, dtype, (stop - start) * row_size, offset=offset)
        stamp = _stamp(stored.path)
    except FileNotFoundError:
        raise _make_changed_error(stored.path) from None
    if stamp != stored.stamp:  # A trainer may be saving its next step there.
        raise _make_changed_error(stored.path)
    return values.reshape(stop - start, *stored.shape[1:])


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease while any process has the file open or mapped for writing."""
    if sys.platform != "linux":
        return True
    with path.open("rb") as file:  # Closing it releases the lease.
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would end this process.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:  # Also if the file is another user's, in which case a writer cannot be ruled out.
            return True
    return False


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_header(path: Path) -> dict[str, _Stored]:
    # The library validates the file. Reading bf16 through it would take ml_dtypes, whose import
    # alone is slower than loading a small model.
    try:
        stamp = _stamp(path)
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (SafetensorError, OSError, ValueError) as error:
        raise StartupError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    return {
        name: _Stored(
            path,
            header[name]["dtype"],
            tuple(header[name]["shape"]),
            8 + size + header[name]["data_offsets"][0],
            stamp,
        )
        for name in names
    }


class RandomWeights:
    """For `load_format: dummy`. They depend only on each tensor's name and shape."""

    def check(self, weight: Weight) -> None:
        """Any tensor can be made."""

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        generator = np.random.default_rng([zlib.crc32(weight.name.encode()), start])
        uniform = generator.random((stop - start, *weight.shape[1:]), np.float32)
        return uniform + np.float32(0.5) if len(weight.shape) == 1 else (uniform - np.float32(0.5)) / 16
