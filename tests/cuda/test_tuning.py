"""`samebits tune` keeps only configurations that give the same bits, and the back end then uses them."""

import json

import pytest
import torch
import triton
from click.testing import CliRunner
from support import run

from samebits import LLM, StartupError
from samebits.backends.cuda import gemm, harness, kernel_configs, lowering, tuning
from samebits.backends.cuda.kernel_configs import AttentionConfig, GemmConfig
from samebits.cli.main import cli

CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SETTINGS = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True, "max_num_tokens": 16}
SETTINGS |= {"kv_cache_config": {"max_tokens": 64}}
FASTEST, INEXACT = GemmConfig(16, 64, 64, 4, 2, swap_operands=True), GemmConfig(32, 64, 64, 4, 2)


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_configs, "cache_folder", lambda: tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def test_the_fastest_bit_equal_configuration_is_written_and_used(model_directory, monkeypatch):
    launched = []

    def launch_gemm(context, config, x, weights, out, *arguments):
        launched.append(config)
        gemm.launch_gemm(context, config, x, weights, out, *arguments)
        if config == INEXACT:
            out.mul_(1.01)

    def measure_seconds(context, launch):
        launch()
        return {INEXACT: 1, FASTEST: 2}.get(launched[-1], 3)

    def generate():
        with LLM(model_directory, **SETTINGS) as llm:
            return llm.fingerprint, run(
                llm, list(range(12)), max_tokens=2, logprobs=2, temperature=0
            ).logprobs

    expected = generate()
    for module in (harness, lowering):
        monkeypatch.setattr(module, "launch_gemm", launch_gemm)
    replacements = {
        "measure_seconds": measure_seconds,
        "GEMM_CANDIDATES": [INEXACT, FASTEST],
        "WEIGHT_BYTES": 1,
    }
    replacements |= {"DECODE_CANDIDATES": [AttentionConfig(32, 4, 2, 1)], "DECODE_WORKLOADS": [(2, 9, 1)]}
    replacements |= {"PREFILL_CANDIDATES": [AttentionConfig(64, 4, 2, 1)], "PREFILL_WORKLOADS": [(1, 20, 20)]}
    for name, value in replacements.items():
        monkeypatch.setattr(tuning, name, value)
    result = CliRunner().invoke(
        cli, ["tune", str(model_directory), "--max_num_tokens", "16"], catch_exceptions=False
    )
    assert f"Rejected {INEXACT}: it gives other bits" in result.output
    assert "Rejected Attention" not in result.output
    launched.clear()
    assert generate() == expected
    assert set(launched) == {FASTEST}


def test_a_damaged_table_is_named(model_directory):
    gpu_name = "interpreter" if triton.knobs.runtime.interpret else torch.cuda.get_device_name()
    kernel_configs.get_table_path(gpu_name).write_text('{"gemm": {"a": {"16": [0, 1, 1, 1, 1]}}}')
    with pytest.raises(StartupError, match=r"cannot read .*kernel-configs.*run samebits tune again"):
        LLM(model_directory, **SETTINGS)
