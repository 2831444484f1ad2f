"""Compiles a runner's launches for a GPU that is not here, and prints their resources as JSON lines.

python compiling.py ARCHITECTURE models|fp8 [KERNEL_NAME ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.backends.cuda.context import InterpreterContext
from samebits.backends.cuda.gemm import Epilogue, launch_gemm
from samebits.backends.cuda.kernel_configs import GemmConfig
from samebits.backends.cuda.lowering import Lowering
from samebits.backends.cuda.memory import Memory
from samebits.backends.cuda.runner import padded_sizes
from samebits.models import record_program

LAYER = {"num_hidden_layers": 2, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
WIDE = LAYER | {"hidden_size": 4096, "intermediate_size": 14_336, "head_dim": 128}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = [
    ("LlamaForCausalLM", WIDE, "bfloat16"),
    ("LlamaForCausalLM", WIDE, "float32"),
    ("Qwen3MoeForCausalLM", WIDE | EXPERTS, "bfloat16"),
    ("Gemma3ForCausalLM", WIDE | {"head_dim": 256}, "bfloat16"),
    ("Gemma3ForCausalLM", WIDE | {"head_dim": 256}, "float32"),
    ("GPT2LMHeadModel", {"n_layer": 2, "n_embd": 768, "n_head": 12, "vocab_size": 128_256}, "bfloat16"),
]


class CompilingContext(InterpreterContext):
    num_processors = 132

    def __init__(self, architecture, kernel_names):
        super().__init__()
        self.capability, self.compiled, self.kernel_names = divmod(architecture, 10), {}, kernel_names
        target = GPUTarget("cuda", architecture, 32)
        driver = SimpleNamespace(
            get_current_device=int, get_current_stream=int, get_current_target=lambda: target
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, *arguments, **options):
        def compile_only(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            self.compiled[compiled.hash] = compiled

        if not self.kernel_names or kernel.__name__ in self.kernel_names:
            super().launch({grid: compile_only}, grid, *arguments, **options)


def describe_kernel(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    instructions = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.[\w.:]+", compiled.asm["ptx"])
    return {
        "name": compiled.name,
        "has_bf16_dot": bool(re.search(r"tt\.dot .*xbf16>", compiled.asm["ttir"])),
        "mma_instructions": sorted(set(instructions)),
        "shared_bytes": compiled.metadata.shared,
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def launch_models(context):
    for name, config, dtype in MODELS:
        program = record_program({"architectures": [name], **config})
        lowering = Lowering(program, context, Memory(torch.device("meta"), dtype, 8192), 64, 32)
        for size in padded_sizes(8192):
            lowering.run_all(size)


def launch_fp8_gemms(context):
    """A tile of 64 rows, one of 16 with swapped operands, and one of 16 without."""
    out = torch.empty(256, 256, device="meta")
    operand = out.to(torch.float8_e4m3fn)
    for block_m, swap_operands in ((64, False), (16, True), (16, False)):
        launch_gemm(
            context, GemmConfig(block_m, 64, 128, 4, 3, swap_operands), operand, operand, out, Epilogue()
        )


if __name__ == "__main__":
    context = CompilingContext(int(sys.argv[1]), sys.argv[3:])
    {"models": launch_models, "fp8": launch_fp8_gemms}[sys.argv[2]](context)
    for compiled in context.compiled.values():
        print(json.dumps(describe_kernel(compiled)))
