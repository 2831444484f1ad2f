"""Scripts, files and flags written for TensorRT-LLM."""

import pytest
from support import MESSAGES, P5
from transformers import PreTrainedTokenizerFast

import samebits
from samebits import LLM, InvalidRequestError, SamplingParams, StartupError
from samebits.cli.main import cli
from samebits.cli.settings import read_settings

CLEAN = "max_batch_size: 3\nkv_cache_config:\n  max_tokens: 100000\n  free_gpu_memory_fraction: 0.5\n"


@pytest.fixture
def settings_of(monkeypatch):
    """What `samebits serve` makes of a command line, short of starting the engine."""
    started = []
    monkeypatch.setattr("samebits.cli.serve.prepare_process", lambda *_: None)
    monkeypatch.setattr("samebits.cli.serve.listen", lambda *_: None)
    monkeypatch.setattr("samebits.cli.serve._run_engine", lambda settings, *_, **__: started.append(settings))

    def parse(flags):
        cli.main(["serve", "m", *flags.split()], standalone_mode=False)
        return started.pop()

    return parse


def test_a_typical_command_line(settings_of, tmp_path, caplog):
    (tmp_path / "extra.yml").write_text(
        CLEAN + "cuda_graph_config:\n  enable_padding: true\nmoe_config: {backend: CUTLASS}\n"
        "guided_decoding_backend: xgrammar\nspeculative_config: {decoding_type: AUTO, max_draft_len: 2}\n"
    )
    settings = settings_of(
        "--host localhost --backend pytorch --tp_size 1 --pp_size 1 --ep_size 1 --cp_size 1 "
        "--trust_remote_code --enable_chunked_prefill --no-telemetry --kv_cache_dtype auto "
        "--max_beam_width 1 --log_level verbose "
        "--free_gpu_memory_fraction 0.7 --hf_revision v2 --tool_parser qwen3 --generation-config auto "
        f"--extra_llm_api_options {tmp_path}/extra.yml --max_num_tokens 64 --set max_num_tokens=1e3 "
        "--set speculative_config.max_draft_len=5 --set cache_transceiver_config.backend=UCX"
    )
    assert settings == samebits.config.Settings(
        model="m",
        revision="v2",
        tool_parser="qwen3",
        generation_config="auto",
        max_batch_size=3,
        max_num_tokens=1000,
        kv_cache_config={"max_tokens": 100_000, "free_gpu_memory_fraction": 0.7},
        speculative_config={"max_draft_len": 5},
        cache_transceiver_config={"backend": "UCX"},
    )
    assert "backend, cuda_graph_config, enable_chunked_prefill, guided_decoding_backend" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp_size 2", "tensor_parallel_size: not supported"),
        ("--ep_size 4", "moe_expert_parallel_size: not supported"),
        ("--enable_attention_dp", "enable_attention_dp: not supported"),
        ("--kv_cache_dtype fp8", "kv_cache_config.dtype: not supported"),
        ("--set model_kwargs.num_hidden_layers=2", "model_kwargs: not supported"),
        ("--set speculative_config.decoding_type=MTP", "not 'MTP'"),
        ("--tool_parser qwen3_coder", "'mistral', not 'qwen3_coder'"),
        ("--set max_batch_size", "key=value"),
        ("--set model.name=1", "model: has no keys"),
    ],
)
def test_a_flag_for_a_missing_feature_is_refused_by_name(settings_of, flags, message):
    with pytest.raises(StartupError, match=message):
        settings_of(flags)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\t# a\tcomment\n"),
        CLEAN.replace("\n", " \t\r\n\t# indented\r\n\t\r\n"),
        CLEAN.replace(": ", ":\t").rstrip() + "\t",
        CLEAN.replace("100000", "1e5").replace("0.5", "5E-1"),
        CLEAN.replace(": ", ":\xa0"),
        "\ufeff---\n" + CLEAN,
    ],
)
def test_an_untidy_file_reads_like_a_clean_one(tmp_path, text):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "untidy").write_bytes(text.encode())
    assert read_settings("m", tmp_path / "untidy") == read_settings("m", tmp_path / "clean")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\n# caf\xe9\n", r"line 2: .*save it as UTF-8"),
        (b"kv_cache_config:\r\n\tmax_tokens: 1", r"line 2: a tab cannot indent YAML; use spaces"),
        (b'a: 1\nchat_template: "C:\\models"', r"line 2: .*backslash"),
        (b"max_batch_size: 1.5e0", "max_batch_size: must be a valid integer"),
    ],
)
def test_an_unreadable_file_gives_line_and_cause(tmp_path, data, message):
    (tmp_path / "c.yaml").write_bytes(data)
    with pytest.raises(StartupError, match=message):
        read_settings("m", tmp_path / "c.yaml")


class Prefer(samebits.LogitsProcessor):
    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        logits[..., 260] = 1e4


def test_a_script_with_only_its_import_changed(small_model):
    policy = samebits.CapacitySchedulerPolicy.MAX_UTILIZATION
    with LLM(
        model=small_model,
        backend="pytorch",
        attn_backend="TRTLLM",
        kv_cache_config=samebits.KvCacheConfig(free_gpu_memory_fraction=None, dtype="auto"),
        cuda_graph_config=samebits.CudaGraphConfig(batch_sizes=[1, 2], enable_padding=True),
        scheduler_config=samebits.SchedulerConfig(capacity_scheduler_policy=policy),
        speculative_config=samebits.SADecodingConfig(max_draft_len=3, is_keep_all=True),
        moe_expert_parallel_size=-1,
        guided_decoding_backend="xgrammar",
    ) as llm:
        reference = PreTrainedTokenizerFast.from_pretrained(small_model)
        for options in ({"tokenize": False}, {"add_generation_prompt": True, "return_dict": False}):
            prompt = llm.tokenizer.apply_chat_template(MESSAGES, **options)
            assert prompt == reference.apply_chat_template(MESSAGES, **options)
        params = SamplingParams(max_tokens=2, logprobs=True, prompt_logprobs=False, logits_processor=Prefer())
        retention = samebits.KvCacheRetentionConfig(decode_retention_priority=35)
        (output,) = llm.generate(
            prompt, params, lora_request=None, kv_cache_retention_config=retention
        ).outputs
        assert (output.text, len(output.logprobs), output.prompt_logprobs) == (" the the", 2, [])
        with pytest.raises(InvalidRequestError, match="lora_request: not supported"):
            llm.generate_async(P5, lora_request="adapter")
        with pytest.raises(InvalidRequestError, match="multi_modal_data: not supported"):
            llm.generate({"prompt": "What is this?", "multi_modal_data": {"image": []}})
        with pytest.raises(TypeError, match="max_tokens"):
            llm.generate(P5, max_tokens=3)
    with pytest.raises(StartupError, match="MTPDecodingConfig is not supported"):
        samebits.MTPDecodingConfig(num_nextn_predict_layers=1)


@pytest.mark.parametrize(
    "params", [{"length_penalty": 2}, {"length_penalty": 1, "best_of": 2}, {"beam_search_diversity_rate": 1}]
)
def test_what_only_beams_obey_is_refused_without_them(params):
    with pytest.raises(InvalidRequestError, match="needs use_beam_search"):
        SamplingParams(**params)
    assert SamplingParams(**params, use_beam_search=True)
    assert SamplingParams(length_penalty=1)
