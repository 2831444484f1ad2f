"""The same bits from every build of the kernels, and their cache."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import families
import pytest

import samebits
from samebits.backends.cpu import library
from samebits.backends.cpu.runner import NUMERICS

# The digests of a greedy request and of a sampled one. If a change to the kernels moves any, raise NUMERICS.
DIGESTS = {
    "cpu-2": {
        "bfloat16": ["1ae3b34882d34098", "f3b785780cb74d76"],
        "float32": ["e7ddd0d1960088ed", "75ee1a0daeb40ed6"],
        "int8": ["877d079bbbc30029", "bd479e57b8e041b1"],
    }
}

EM_AARCH64 = 183  # ELF's number for the machine.

BUILDS = {"native": {}}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    if "+avx512vl" in library.target_cpu()[1]:
        features = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl"
        BUILDS["avx512 without bf16"] = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": features}

SCRIPT = """
import hashlib, sys
from samebits import LLM
from support import P5
from support import PROSE

sampled = dict(temperature=0.9, top_k=500, top_p=0.95, min_p=0.001)
sampled |= dict(repetition_penalty=1.2, frequency_penalty=0.3)
requests = [
    dict(temperature=0, logprobs=3, prompt_logprobs=1, max_tokens=16),
    dict(seed=2, logprobs=3, logprobs_mode="processed", n=3, max_tokens=24, **sampled),
]
settings = {"quantization" if sys.argv[2] == "int8" else "dtype": sys.argv[2]}
for result in LLM(sys.argv[1], **settings).generate([PROSE * 3, P5], requests, use_tqdm=False):
    entries = [entry for output in result.outputs for entry in output.prompt_logprobs[1:] + output.logprobs]
    bits = [(token, found.logprob.hex(), found.rank) for entry in entries for token, found in entry.items()]
    print(hashlib.sha256(repr(bits).encode()).hexdigest()[:16])
"""


def output_of(build, script, *arguments):
    paths = os.pathsep.join(map(str, (Path(__file__).parents[1], Path(samebits.__file__).parents[1])))
    environment = os.environ | BUILDS[build] | {"PYTHONPATH": paths}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True)


@pytest.mark.parametrize("dtype", DIGESTS[NUMERICS])
@pytest.mark.parametrize("build", BUILDS)
def test_every_build_gives_the_pinned_bits(model, build, dtype):
    assert output_of(build, SCRIPT, model, dtype).split() == DIGESTS[NUMERICS][dtype]


FAMILY_SCRIPT = """
import sys
import families
from support import run

params = dict(seed=1, logprobs=3, prompt_logprobs=1, max_tokens=8)
for settings in ({}, {"dtype": "float32"}, {"quantization": "int8"}):
    for folder in sys.argv[1:]:
        with families.load(folder, **settings) as llm:
            output = run(llm, families.tokens(100), **params)
            entries = output.prompt_logprobs[1:] + output.logprobs
            print(*(f"{token}:{found.logprob.hex()}" for entry in entries for token, found in entry.items()))
"""


def test_every_build_gives_the_same_bits_for_each_family(tmp_path):
    folders = [tmp_path / case for case in families.CASES]
    for folder in folders:
        families.build(folder.name, folder)
    native, *others = (output_of(build, FAMILY_SCRIPT, *folders).splitlines() for build in BUILDS)
    assert len(native) == 3 * len(folders)
    for other in others:
        assert other == native


def test_the_kernels_compile_for_arm64():
    """They are not run."""
    build = {"NUMBA_CPU_NAME": "neoverse-n1", "NUMBA_CPU_FEATURES": "+neon", "NUMBA_OPT": "0"}
    command = [sys.executable, Path(__file__).with_name("cross_compiling.py")]
    code = subprocess.check_output(command, env=library.build_environment("bfloat16") | build)
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", EM_AARCH64)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Loads the kernels through a cache in `tmp_path`, and returns how often they were compiled."""
    calls = []
    monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_compile", lambda dtype: calls.append(dtype) or b"object code")
    monkeypatch.setattr(library, "Library", bytes)

    def load():
        assert library.load_library.__wrapped__("bfloat16") == b"object code"
        return len(calls)

    return load


def test_the_cache_misses_when_damaged_or_made_for_another_cpu(compilations, monkeypatch, tmp_path):
    assert [compilations(), compilations()] == [1, 1]
    (cached,) = (tmp_path / "cache").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    assert [compilations(), compilations()] == [2, 2]
    monkeypatch.setenv("NUMBA_CPU_NAME", "another")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma")
    assert compilations() == 3


def test_an_unwritable_cache_costs_only_a_warning(compilations, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert compilations() == 1
    assert "SAMEBITS_CACHE_DIR" in caplog.text


def test_an_update_compiles_nothing(small_model, monkeypatch, tmp_path):
    with samebits.LLM(small_model) as llm:
        monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(library, "Library", lambda _: pytest.fail("kernels were loaded again"))
        llm.update_weights(small_model)
        assert llm.weight_version == "1"
