"""The self-test passes on correct kernels, and names one whose bits depend on the batch."""

import pytest
import torch
import triton

from samebits import StartupError
from samebits.backends.cuda import harness, self_test
from samebits.backends.cuda.context import CudaContext, InterpreterContext
from samebits.backends.cuda.kernel_configs import GemmConfig
from samebits.backends.cuda.kernels import attention, linear, rows
from samebits.models import record_program
from samebits.pipeline.partition import partition

PROGRAM = self_test.build_small_model()
DTYPE = "float32"


@pytest.fixture
def context(monkeypatch, tmp_path):
    context = InterpreterContext() if triton.knobs.runtime.interpret else CudaContext(0)
    monkeypatch.setattr(self_test, "cache_folder", lambda: tmp_path)
    return context


def perturb_output(monkeypatch, context, kernel, output_index, should_perturb, factor=1 + 2**-22):
    """Scale a kernel's output after each launch whose arguments satisfy `should_perturb`."""
    launch = context.launch

    def launch_and_perturb(launched_kernel, grid, *arguments, **options):
        launch(launched_kernel, grid, *arguments, **options)
        if launched_kernel is kernel and should_perturb(arguments):
            arguments[output_index].mul_(factor)

    monkeypatch.setattr(context, "launch", launch_and_perturb)


def test_a_pass_is_cached_and_a_failure_is_not(context, monkeypatch):
    with monkeypatch.context() as patch:
        perturb_output(patch, context, linear.linear, 3, lambda _: True, torch.nan)
        for _ in range(2):
            with pytest.raises(StartupError, match="the self-test failed"):
                self_test.ensure_self_test_passed(context, PROGRAM, DTYPE, 4, 16)
    self_test.ensure_self_test_passed(context, PROGRAM, DTYPE, 4, 16)
    perturb_output(monkeypatch, context, linear.linear, 3, lambda _: True, torch.nan)
    self_test.ensure_self_test_passed(context, PROGRAM, DTYPE, 4, 16)
    context.model += " (another model)"
    with pytest.raises(StartupError, match="another model"):
        self_test.ensure_self_test_passed(context, PROGRAM, DTYPE, 4, 16)


def test_a_pipeline_stage_with_experts_is_tested(context, monkeypatch):
    config = {"model_type": "mixtral", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 32}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    stage = partition(record_program(config), 2, [1, 1])[1].program
    monkeypatch.setattr(self_test, "check_small_model", lambda *_: None)
    monkeypatch.setattr(self_test, "check_attention", lambda *_: None)
    self_test.ensure_self_test_passed(context, stage, "bfloat16", 2, 16)
    perturb_output(monkeypatch, context, linear.linear, 3, lambda arguments: arguments[-3], torch.nan)
    with pytest.raises(StartupError, match="for 64x64 bfloat16 gated"):
        self_test.ensure_self_test_passed(context, stage, "bfloat16", 4, 16)


def test_a_gemm_tile_that_rounds_differently_is_named(context, monkeypatch):
    problem, default = harness.list_gemms(context, PROGRAM, DTYPE, 4)[0]
    context.tuned_table.gemm[problem.key] = {2: GemmConfig(16, 128, default.block_k, 4, 2)}
    gemms = [gemm for gemm in harness.list_gemms(context, PROGRAM, DTYPE, 4) if gemm[0] == problem]
    with context.running():
        self_test.check_gemms(context, gemms)
        perturb_output(
            monkeypatch, context, linear.linear, 3, lambda arguments: arguments[0].block_shape[0] == 16
        )
        with pytest.raises(StartupError, match=r"kernel linear: for 256x128 float32, .*block_m=16"):
            self_test.check_gemms(context, gemms)


def test_decode_attention_that_differs_from_prefill_is_named(context, monkeypatch):
    perturb_output(monkeypatch, context, attention.attend, 2, lambda arguments: not arguments[-1])
    with context.running(), pytest.raises(StartupError, match="kernel attend: for 2/1 heads of 64"):
        self_test.check_attention(context, PROGRAM.ops[3], DTYPE, 16)


def test_a_graph_that_differs_from_eager_launches_is_refused(context, monkeypatch):
    record = context.record

    def record_twice(launch):  # The second replay adds the last layer to the residual again.
        return record(lambda: (launch(), launch()))

    monkeypatch.setattr(context, "record", record_twice)
    with pytest.raises(StartupError, match="a CUDA graph gives other bits"):
        self_test.check_small_model(context, DTYPE)


def test_a_kernel_that_differs_from_the_cpu_is_refused(context, monkeypatch):
    perturb_output(monkeypatch, context, rows.norm, 1, lambda _: True, 1.01)
    with pytest.raises(StartupError, match="logits differ from the CPU's"):
        self_test.check_small_model(context, DTYPE)
