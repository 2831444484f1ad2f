import contextlib
import gc
import os
import signal
import sys

import hypothesis
import pytest
from live_servers import serving
from model_files import copy_model, edit_json, model_folder, random_model
from support import TINY_POOL

from samebits import LLM

CPU_COUNT = os.process_cpu_count()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Without cached bytecode, each of the hundreds of subprocesses would compile every module that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# PyTorch's threads spin at barriers, which makes it many times slower while another worker has a core.
# The engine does not read this variable.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="for tests/conformance")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, children would ignore it.
    if config.option.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that these tests see the same machine everywhere.
        return
    import torch

    if not torch.cuda.is_available():
        from samebits.backends.cuda import layout

        os.environ["TRITON_INTERPRET"] = "1"
        from triton_interpreter import remove_redundant_work  # Triton reads the variable on import.

        remove_redundant_work()
        layout.SPAN = 128  # The interpreter is too slow to get past a real one.
        config.option.markexpr += " and not heavy"
        config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton")  # NumPy, on masked lanes.


def pytest_collection_finish():
    """A full collection of the imported modules' objects would stall a client in mid-stream."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise Triton's bindings report leaks at exit.


@contextlib.contextmanager
def override_cpu_count(cpu_count):
    """Sets the default `num_threads` of the engines that start inside, in this process or a child."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "process_cpu_count", lambda: cpu_count)
        patch.setenv("PYTHON_CPU_COUNT", str(cpu_count))
        yield


@pytest.fixture(scope="module")
def single_threaded():
    """For modules that do not test kernels: an idle kernel thread would spin on the other worker's core."""
    with override_cpu_count(1):
        yield


@pytest.fixture(scope="session")
def model():
    return model_folder()


@pytest.fixture(scope="session")
def llm(model):
    with override_cpu_count(CPU_COUNT):  # Even if a single-threaded module is the first to request it.
        engine = LLM(model, speculative_config=None)
    with engine:
        yield engine


@contextlib.contextmanager
def start_solo_engine(model):
    """Runs a request alone, with no cache, chunking, overlap, preemption or second thread."""
    settings = {"disable_overlap_scheduler": True, "max_num_tokens": 8192, "speculative_config": None}
    with LLM(model, num_threads=1, kv_cache_config={"enable_block_reuse": False}, **settings) as engine:
        yield lambda prompt, params: engine.generate(prompt, params, use_tqdm=False).outputs


@pytest.fixture(scope="session")
def solo(model):
    with start_solo_engine(model) as generate:
        yield generate


@pytest.fixture(scope="session")
def small_solo(small_model):
    with start_solo_engine(small_model) as generate:
        yield generate


@pytest.fixture(scope="session")
def oracle(model):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    random_model(folder)
    return folder


@pytest.fixture(scope="session")
def truncated_model(model, tmp_path_factory):
    """The real model's first layers: real weights and kernel shapes at a fraction of the cost."""
    from safetensors.torch import load_file, save_file

    directory, layer_count = copy_model(model, tmp_path_factory.mktemp("truncated")), 3
    removed_prefixes = tuple(f"model.layers.{index}." for index in range(layer_count, 30))
    tensors = load_file(path := directory / "model.safetensors")
    path.unlink()
    save_file({name: tensors[name] for name in tensors if not name.startswith(removed_prefixes)}, path)
    edit_json(directory / "config.json", num_hidden_layers=layer_count)
    return directory


@pytest.fixture(scope="session")
def truncated_solo(truncated_model):
    with start_solo_engine(truncated_model) as generate:
        yield generate


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Other weights for the small model."""
    folder = tmp_path_factory.mktemp("trained")
    random_model(folder, seed=1)
    return str(folder)


@pytest.fixture
def stack():
    """Enters a context until the test ends."""
    with contextlib.ExitStack() as exits:
        yield exits.enter_context


@pytest.fixture
def small_copy(small_model, tmp_path):
    return copy_model(small_model, tmp_path / "model")


@pytest.fixture(scope="session")
def server(model):
    with contextlib.ExitStack() as exits:
        with override_cpu_count(CPU_COUNT):  # As for `llm`.
            running = exits.enter_context(serving(model, key="secret-key", speculative_config=None))
        yield running


@pytest.fixture(scope="session")
def tiny_server(model):
    with serving(model, kv_cache_config=TINY_POOL, max_num_tokens=32, num_threads=1) as running:
        yield running
