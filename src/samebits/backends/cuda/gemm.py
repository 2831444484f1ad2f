"""Selects a configuration for a matrix product, and launches it."""

from typing import NamedTuple

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.kernel_configs import GemmConfig, get_default_gemm_config
from samebits.backends.cuda.kernels.linear import linear
from samebits.backends.program import Activation


class Epilogue(NamedTuple):
    activation: Activation = Activation.NONE
    gated: bool = False  # Gate and up features alternate, and the output has half as many.
    adds: bool = False  # The result is added to the output.


class GemmProblem(NamedTuple):
    """A matrix product, for any number of rows."""

    out_features: int
    in_features: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    epilogue: Epilogue

    @property
    def key(self) -> str:
        """Its name in the tuned table and in messages."""
        suffix = " gated" if self.epilogue.gated else " residual" if self.epilogue.adds else ""
        return f"{self.out_features}x{self.in_features} {str(self.dtype).removeprefix('torch.')}{suffix}"


class ExpertTiles(NamedTuple):
    """The row tiles of a grouped product: at most `max_count`, each with its rows and its expert."""

    max_count: int
    descriptions: torch.Tensor


def describe_gemm(x: torch.Tensor, out: torch.Tensor, epilogue: Epilogue) -> GemmProblem:
    return GemmProblem(out.shape[1] * (1 + epilogue.gated), x.shape[1], x.dtype, out.dtype, epilogue)


def select_gemm_config(context: InterpreterContext, problem: GemmProblem, num_rows: int) -> GemmConfig:
    """The tuned configuration for the next higher number of rows, or the default."""
    tuned = context.tuned_table.gemm.get(problem.key, {})
    if max_rows := min((rows for rows in tuned if rows >= num_rows), default=0):
        return tuned[max_rows]
    return get_default_gemm_config(
        context.capability, context.num_processors, problem.dtype, num_rows, problem.out_features
    )


def launch_gemm(
    context: InterpreterContext,
    config: GemmConfig,
    x: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    epilogue: Epilogue,
    bias: torch.Tensor | None = None,
    expert_tiles: ExpertTiles | None = None,
) -> None:
    """`out = epilogue(x @ weights.T + bias)`, for `x` of [rows, in_features]."""
    out_features = describe_gemm(x, out, epilogue).out_features
    num_row_tiles, descriptions = expert_tiles or (cdiv(len(x), config.block_m), None)
    context.launch(
        linear,
        (num_row_tiles * cdiv(out_features, config.block_n),),
        TensorDescriptor.from_tensor(x, [config.block_m, config.block_k]),
        TensorDescriptor.from_tensor(weights, [config.block_n, config.block_k]),
        *(bias, out, out.stride(0), len(x), num_row_tiles, out_features, x.shape[1], descriptions),
        *(epilogue.activation.value, epilogue.gated, epilogue.adds, config.swap_operands),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
