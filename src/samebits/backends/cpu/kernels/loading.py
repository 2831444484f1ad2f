"""Entry points that prepare weights. Any thread may call them, also while steps run."""

from samebits.backends.cpu.kernels.pointers import op_at
from samebits.backends.cpu.kernels.rows import quantize_rows
from samebits.backends.cpu.kernels.squeezed import expand, squeeze
from samebits.backends.cpu.kernels.target import FLUSH_TO_ZERO, swap_float_mode
from samebits.backends.cpu.layout import WORD_BYTES


def squeeze_panel(panel: int, panel_bytes: int, depth: int, _: int) -> int:
    squeeze(panel, panel_bytes, depth)
    return 0


def expand_panel(panel: int, panel_bytes: int, depth: int, target: int) -> int:
    """The target is a panel of the same shape, whose bases are all zero."""
    expand(panel, panel_bytes, depth, target + panel_bytes - depth * WORD_BYTES)
    return 0


def quantize_weights(op: int, num_rows: int, scratch: int, _: int) -> int:
    mode = swap_float_mode(FLUSH_TO_ZERO)
    quantize_rows(op_at(op)[0], range(num_rows), scratch)
    swap_float_mode(mode)
    return 0
