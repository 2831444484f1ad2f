"""The compiled kernels: built once for each CPU and dtype, cached on disk and loaded from there.

Numba runs in a child process and hands back an object file. The server is thus spared Numba's
start-up time and memory, and its cache, which is pickled and misses changes to a callee's file.
"""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding as llvm

from samebits.backends.program import Activation
from samebits.core.plan import Report
from samebits.core.token_hash import HASH_MASK, HASH_MULTIPLIER
from samebits.errors import StartupError
from samebits.machine import cache_folder

ENTRY_POINTS = ("submit", "work", "squeeze_panel", "expand_panel", "quantize_weights")
_DIGEST_BYTES = 32

logger = logging.getLogger(__name__)


class Library:
    """The entry points of `kernels/team.py` and `kernels/loading.py`."""

    def __init__(self, code: bytes) -> None:
        self._jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._jit.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._jit.finalize_object()
        signature = [ctypes.c_int64] * 5
        # `submit` is brief, so it keeps the GIL rather than queue for it again. The rest drop it.
        self.submit = ctypes.PYFUNCTYPE(*signature)(self._jit.get_function_address("submit"))
        self.work, self.squeeze_panel, self.expand_panel, self.quantize_weights = (
            ctypes.CFUNCTYPE(*signature)(self._jit.get_function_address(name)) for name in ENTRY_POINTS[1:]
        )


def target_cpu() -> tuple[str, str]:
    """The name and features of the CPU to build for: this one, unless Numba's variables differ."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = target_cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, jit=True)


@functools.cache
def load_library(dtype: str) -> Library:
    _check_cpu()
    path = cache_folder() / f"kernels-{dtype}-{_build_key()}.o"
    if (code := _read(path)) is None:
        code = _compile(dtype)
        _write(path, code)
    return Library(code)


def _check_cpu() -> None:
    machine = platform.machine()
    has_avx2 = {"+avx2", "+fma"} <= set(target_cpu()[1].split(","))
    if not (machine in ("aarch64", "arm64") or (machine == "x86_64" and has_avx2)):
        raise StartupError(f"this {machine} CPU will not do: x86-64 with AVX2 and FMA, or Arm64")


def _build_key() -> str:
    here = Path(__file__).parent
    sources = [
        *sorted(here.glob("kernels/*.py")),
        here / "layout.py",
        here.parent / "records.py",
        Path(__file__),
    ]
    tools = (
        target_cpu(),
        llvm.get_process_triple(),
        version("numba"),
        version("llvmlite"),
        list(Report),
        list(Activation),
        (HASH_MULTIPLIER, HASH_MASK),
    )
    text = b"".join(source.read_bytes() for source in sources) + repr(tools).encode()
    return hashlib.sha256(text).hexdigest()[:24]


def build_environment(dtype: str) -> dict[str, str]:
    """For a process that imports the kernels."""
    name, features = target_cpu()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    return environment | {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "SAMEBITS_KERNEL_DTYPE": dtype,
        "PYTHONPATH": str(Path(__file__).parents[3]) + os.pathsep + os.pathsep.join(sys.path),
    }


def _compile(dtype: str) -> bytes:
    logger.info("Compiling the %s kernels for this CPU. This happens once.", dtype)
    environment = build_environment(dtype) | {"NUMBA_OPT": "0"}  # The whole is optimized once, at the end.
    command = [sys.executable, "-P", "-m", f"{__package__}.kernels"]
    child = subprocess.run(command, env=environment, capture_output=True, check=False)
    if child.returncode:
        raise StartupError(f"the kernels did not compile: {child.stderr.decode(errors='replace')}")
    return child.stdout


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (whole := Path(folder, path.name)).write_bytes(hashlib.sha256(code).digest() + code)
            whole.replace(path)
    except OSError as error:
        logger.warning("The kernels will be compiled at every start (set SAMEBITS_CACHE_DIR): %s", error)
