"""Chooses the device, and fills in the settings whose defaults depend on it."""

import logging
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from samebits.backends.cpu.device import Cpu
from samebits.backends.device import ALONE, LocalDevice, Seat
from samebits.config import Settings
from samebits.errors import StartupError, install_hint
from samebits.machine import usable_cores

if TYPE_CHECKING:
    from samebits.backends.cuda.device import Cuda

logger = logging.getLogger(__name__)

CUDA_DEFAULTS = {"max_batch_size": 1024, "max_num_tokens": 8192}
DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.


def with_device_defaults(settings: Settings) -> Settings:
    if settings.quantization != "none" and settings.device == "cuda":
        raise StartupError(f"setting quantization: {settings.quantization} runs only on the CPU")
    if settings.device == "cuda" and settings.has_ray_stages and not settings.has_draft_model:
        device = "cuda"  # Each stage checks its own node, and this process needs no GPU.
    else:
        device = _choose(settings.device) if settings.quantization == "none" else "cpu"
    defaults = CUDA_DEFAULTS if device == "cuda" else {}
    resolved = {key: value for key, value in defaults.items() if key not in settings.model_fields_set}
    num_threads = settings.num_threads or max(1, usable_cores() // settings.pipeline_parallel_size)
    values: dict[str, Any] = dict(settings) | resolved | {"device": device, "num_threads": num_threads}
    # Unlike model_copy, this keeps model_fields_set to the settings that the user gave.
    return Settings.model_construct(set(settings.model_fields_set), **values)


def open_device(settings: Settings, seat: Seat = ALONE) -> LocalDevice:
    assert settings.num_threads
    cache, basics = settings.kv_cache_config, (settings.dtype, settings.max_num_tokens)
    if settings.device == "cpu":
        fraction = cache.memory_fraction / settings.pipeline_parallel_size
        return Cpu(*basics, fraction, settings.num_threads, settings.quantization == "int8")
    return open_cuda_device(settings, seat)


def open_cuda_device(settings: Settings, seat: Seat = ALONE) -> Cuda:
    from samebits.backends.cuda.device import Cuda

    return Cuda(
        settings.dtype, settings.max_num_tokens, settings.kv_cache_config.free_gpu_memory_fraction, seat
    )


def _choose(wanted: str) -> str:
    if wanted == "cuda" and (problem := _cuda_problem()):
        raise StartupError(f"setting device: {problem}")
    if wanted == "auto" and any(map(os.path.exists, DRIVER_FILES)):
        logger.warning("The model runs on the CPU. To opt in to the GPU, which is untested, set device: cuda")
    return "cuda" if wanted == "cuda" else "cpu"


def _cuda_problem() -> str | None:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        return f"cuda needs {' and '.join(missing)}: {install_hint('cuda')}"
    from samebits.backends.cuda.device import find_problem

    return find_problem()
