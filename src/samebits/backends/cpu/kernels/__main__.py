"""Compile the kernels, and write them to standard output as one object file."""

import sys

import numba
from llvmlite import binding as llvm

from samebits.backends.cpu.kernels import loading, team
from samebits.backends.cpu.library import ENTRY_POINTS, target_machine

_SIGNATURE = numba.int64(numba.int64, numba.int64, numba.int64, numba.int64)


def build_module(machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly("")
    for name in ENTRY_POINTS:
        compiled = numba.cfunc(_SIGNATURE, error_model="numpy", _nrt=False)(
            (vars(team) | vars(loading))[name]
        )
        part = llvm.parse_assembly(compiled.inspect_llvm())
        part.get_function(compiled.native_name).name = name
        module.link_in(part)
    # Once the rest is private, LLVM can inline it and see, by the second pass, that nothing raises.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in ENTRY_POINTS:
            value.linkage = "internal"
    for level in (1, 3):
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
        passes.getModulePassManager().run(module, passes)
    return module


def main() -> None:
    machine = target_machine()
    module = build_module(machine)
    # The server loads this without Numba's runtime, and libm would break the promise.
    needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    if needed != {"usleep"}:
        sys.exit(f"the kernels must call nothing but usleep, yet they need {sorted(needed)}")
    sys.stdout.buffer.write(machine.emit_object(module))


if __name__ == "__main__":
    main()
