"""Builds the kernels as an Arm64 machine would, and writes the object file to standard output."""

import platform

from llvmlite import binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
platform.machine = lambda: "aarch64"

if __name__ == "__main__":
    from samebits.backends.cpu.kernels.__main__ import main

    main()
