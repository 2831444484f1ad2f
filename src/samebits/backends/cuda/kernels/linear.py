"""Matrix products. One program walks the whole depth of its tile in order, so nothing is ever split."""

import triton
import triton.language as tl

from samebits.backends.cuda.kernels.common import LOG2_E, Block, Pointer, Scalar, await_inputs, dot
from samebits.backends.program import Activation

SILU, GELU = tl.constexpr(Activation.SILU.value), tl.constexpr(Activation.GELU.value)
BAND = tl.constexpr(8)  # Tiles of rows that pass the weights together, so that both stay in L2.


@triton.jit
def _activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == SILU:
        x = x / (1.0 + tl.exp2(x * -LOG2_E))
    elif ACTIVATION == GELU:  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x = x / (1.0 + tl.exp2(tl.fma(x * x, 0.044715, 1.0) * x * (-1.5957691216057308 * LOG2_E)))
    return x


@triton.jit
def _place(row_tiles: Scalar, column_tiles: Scalar) -> tuple[Scalar, Scalar]:
    band, within = tl.program_id(0) // (BAND * column_tiles), tl.program_id(0) % (BAND * column_tiles)
    height = tl.minimum(row_tiles - band * BAND, BAND)
    return band * BAND + within % height, within // height


@triton.jit(do_not_specialize=["num_rows", "row_tiles"])
def linear(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    num_rows: int,
    row_tiles: int,
    width: int,
    depth: int,
    expert_tiles: Pointer,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    SWAP_OPERANDS: tl.constexpr,
) -> None:
    """`x` and `weights` are tensor descriptors, which give the tile's shape and read zeros past an edge.

    With `expert_tiles`, each tile of rows has weights of its own. A gate's outputs alternate with those
    that it gates.
    """
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weights.block_shape[0]
    row_tile, column_tile = _place(row_tiles, tl.cdiv(width, COLUMNS))
    first_row, first_column = row_tile * ROWS, column_tile * COLUMNS
    first_weight = first_column
    await_inputs()
    if expert_tiles is not None:
        about = expert_tiles + 3 * row_tile
        first_row, num_rows = tl.load(about), tl.load(about + 1)
        first_weight += tl.load(about + 2) * width
    if first_row < num_rows:
        if SWAP_OPERANDS:
            transposed = tl.zeros((COLUMNS, ROWS), tl.float32)
            for k in range(0, depth, x.block_shape[1]):
                transposed = dot(weights.load([first_weight, k]), x.load([first_row, k]).T, transposed)
            total = transposed.T
        else:
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for k in range(0, depth, x.block_shape[1]):
                total = dot(x.load([first_row, k]), weights.load([first_weight, k]).T, total)

        columns = first_column + tl.arange(0, COLUMNS)
        if bias is not None:
            total += tl.load(bias + columns, columns < width, 0.0)[None, :]
        if GATED:
            gates, values = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
            total = _activate(gates, ACTIVATION) * values
            columns = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        else:
            total = _activate(total, ACTIVATION)
        _store(
            out + first_row.to(tl.int64) * out_stride, out_stride, num_rows - first_row, columns, total, ADDS
        )


@triton.jit
def _store(
    out: Pointer, stride: Scalar, num_rows: Scalar, columns: Block, total: Block, ADDS: tl.constexpr
) -> None:
    """It may write a row's padding, since a mask in whole vectors keeps the stores wide."""
    rows = tl.arange(0, total.shape[0])[:, None]
    places, inside = out + rows * stride + columns[None, :], (rows < num_rows) & (columns[None, :] < stride)
    if ADDS:
        total += tl.load(places, inside)
    tl.store(places, total, inside)
