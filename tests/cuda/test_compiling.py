"""What the compiled kernels show without a GPU: their resources, and how their MMA instructions round."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import samebits.backends.cuda.kernels

# The name in mmasim, and the shared memory that one program may use.
ARCHITECTURES = {
    80: ("Ampere", 163 * 1024),
    89: ("Ada Lovelace", 99 * 1024),
    90: ("Hopper", 227 * 1024),
    100: ("Blackwell", 227 * 1024),
}
MAX_STACK_BYTES = 512  # For each thread. A spilled accumulator would take more.


def compile_kernels(architecture, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compiling.py"), str(architecture), *arguments]
    return list(map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines()))


@pytest.fixture
def simulate_dot_products(monkeypatch):
    """Returns the bits that a PTX instruction gives for fixed random dot products, in mmasim's model."""
    # mmasim builds an extension with ninja, which it installs beside the interpreter.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    from mmasim import nv_ptx

    def simulate(architecture, instruction, dtype):
        name, fields = ARCHITECTURES[architecture][0], instruction.split(".")
        match fields:
            case ["mma", "sync", "aligned", shape, "row", "col", *types]:
                model = nv_ptx.MMA(name, ".".join([shape, *types]))
            case ["wgmma", "mma_async", "sync", "aligned", *shape_and_types]:
                model = nv_ptx.WGMMA(name, ".".join(shape_and_types))
            case _:  # Its shape and types are run-time operands.
                assert instruction == "tcgen05.mma.cta_group::1.kind::f16"
                model = nv_ptx.TCGen05MMA(name, "m64n8k16.kind::f16.f32.bf16.bf16")
        left, right = torch.randn(2, 256, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
        total = torch.zeros(256)
        for left_step, right_step in zip(left.split(model.k, 1), right.split(model.k, 1), strict=True):
            total = model.dpa(left_step.to(model.a_type), right_step.to(model.b_type), total)
        return total.numpy().tobytes()

    return simulate


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_variant_fits_and_all_round_alike(architecture, simulate_dot_products):
    # The other kernels have one form before Hopper, and one from Hopper on.
    kernel_names = ["linear", "attend"] if architecture in (89, 100) else []
    kernels = compile_kernels(architecture, "models", *kernel_names)
    variants = Counter(kernel["name"] for kernel in kernels)
    sources = Path(samebits.backends.cuda.kernels.__file__).parent.glob("*.py")
    assert len(variants) == (
        len(kernel_names) or sum(path.read_text().count("    await_inputs()\n") for path in sources)
    )
    # The number of rows must not choose among other kernels that sum along a row.
    assert variants["attend"] == 10  # Decode and prefill, for each shape of head and dtype.
    assert variants["pick_token"] == (0 if kernel_names else 1)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= ARCHITECTURES[architecture][1], kernel
        assert kernel["stack_bytes"] <= MAX_STACK_BYTES, kernel
        assert bool(kernel["mma_instructions"]) == kernel["has_bf16_dot"], (
            kernel
        )  # float32 must not use TF32.
    instructions = {instruction for kernel in kernels for instruction in kernel["mma_instructions"]}
    assert (
        len(
            {simulate_dot_products(architecture, instruction, torch.bfloat16) for instruction in instructions}
        )
        == 1
    )


def test_an_fp8_tile_below_64_rows_rounds_differently_on_hopper(simulate_dot_products):
    """So the comparison above can fail. With swapped operands, such a tile agrees with the others."""
    tall, swapped, short = (
        {
            simulate_dot_products(90, instruction, torch.float8_e4m3fn)
            for instruction in kernel["mma_instructions"]
        }
        for kernel in compile_kernels(90, "fp8")
    )
    assert len(tall) == 1
    assert tall == swapped != short
