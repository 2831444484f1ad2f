"""Memory straight from the kernel, which is zeroed, lazy and can be given back."""

import contextlib
import mmap
from typing import Any, cast

import numpy as np

from samebits.errors import StartupError

HUGE_PAGE = 2 << 20


def give_back(reserved: np.ndarray) -> None:
    """Free the memory behind what `reserve` gave. It then reads as zeros, or as it was."""
    whole: Any = reserved
    while not isinstance(whole, memoryview):
        whole = whole.base
    cast(mmap.mmap, whole.obj).madvise(mmap.MADV_DONTNEED)


def reserve(num_bytes: int, purpose: str, huge_pages: bool = True) -> np.ndarray:
    """Zeroed bytes that take memory only once they are touched."""
    try:
        area = mmap.mmap(-1, num_bytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise StartupError(f"cannot reserve {num_bytes / 2**30:.1f} GiB for {purpose}") from None
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux can be built without them.
            area.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(area, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE :][:num_bytes]
