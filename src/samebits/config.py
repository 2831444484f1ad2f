"""The settings: one schema for `LLM(...)`, YAML files and flags."""

import logging
import os
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from samebits.core.plan import MAX_IN_FLIGHT
from samebits.errors import StartupError
from samebits.sampling_params import LogprobMode
from samebits.schema import FieldError, Schema, explain, refuse_unless_neutral

logger = logging.getLogger(__name__)

PathText = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]

Size = Annotated[
    ByteSize,
    Field(ge=0),
    # From a flag, 1e9 comes as text.
    BeforeValidator(lambda size: float(size) if re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", str(size)) else size),
]
Counts = Annotated[
    list[PositiveInt],
    Field(min_length=1),
    BeforeValidator(lambda sizes: str(sizes).split(",") if isinstance(sizes, int | str) else sizes),
]

# TensorRT-LLM's keys that cannot change a result here.
_INERT = frozenset(
    """
    allreduce_strategy attention_dp_config attn_backend backend batch_wait_max_tokens_ratio
    batch_wait_timeout_iters batch_wait_timeout_ms cuda_graph_config enable_autotuner
    enable_chunked_prefill enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
    enable_mixed_sampler enable_trtllm_sampler garbage_collection_gen0_threshold gather_generation_logits
    gpus_per_node guided_decoding_backend iter_stats_max_iterations max_beam_width max_input_len
    moe_backend moe_config num_postprocess_workers nvfp4_gemm_config otlp_traces_endpoint
    perf_metrics_max_requests postprocess_tokenizer_dir print_iter_log request_stats_max_iterations
    return_perf_metrics sampler_type scheduler_config server_role telemetry_config
    torch_compile_config trust_remote_code use_torch_sampler
    """.split()  # noqa: SIM905
)
_INERT_KV = frozenset(
    """
    avg_seq_len block_reuse_config copy_on_partial_reuse disk_prefetch_num_reqs enable_kv_pool_rebalance
    enable_partial_reuse event_buffer_max_size max_util_for_resume onboard_blocks
    pool_ratio secondary_offload_min_priority use_kv_cache_manager_v2
    """.split()  # noqa: SIM905
)
_INERT_TRANSCEIVER = frozenset(
    """
    enable_pipelined_transfer kv_cache_bounce_size_mb kv_transfer_poll_interval_ms
    kv_transfer_sender_future_timeout_ms max_num_tokens max_tokens_in_buffer transceiver_runtime
    """.split()  # noqa: SIM905
)
_INERT_SPECULATION = frozenset(
    """
    acceptance_rate_threshold acceptance_rate_window_size draft_len_schedule enable_penalty is_keep_all
    is_public_pool is_use_oldest max_concurrency use_rejection_sampling
    """.split()  # noqa: SIM905
)

# Features that samebits lacks, with the values that ask for nothing.
_MISSING: dict[str, tuple[Any, ...]] = {
    "build_config": (),
    "context_parallel_size": (1,),
    "cp_config": ({},),
    "enable_attention_dp": (False,),
    "enable_lora": (False,),
    "kv_connector_config": (),
    "lora_config": (),
    "model_kwargs": ({},),
    "moe_cluster_parallel_size": (1, -1),
    "moe_expert_parallel_size": (1, -1),
    "moe_tensor_parallel_size": (1, -1),
    "quant_config": (),
    "sparse_attention_config": (),
    "tensor_parallel_size": (1,),
    "tokenizer_mode": ("auto", "slow", "hf", "fast"),
}
_MISSING_KV: dict[str, tuple[Any, ...]] = {
    "dtype": ("auto",),
    "sink_token_length": (0,),
}


def drop_inert(values: dict[str, Any], inert: frozenset[str]) -> dict[str, Any]:
    if names := sorted(inert & values.keys()):
        logger.warning("These settings have no effect in samebits: %s", ", ".join(names))
    return {key: value for key, value in values.items() if key not in inert}


class KvCacheConfig(Schema):
    max_tokens: PositiveInt | None = None
    """Tokens of KV that the pool holds. The default follows from memory_fraction."""
    memory_fraction: float = Field(0.25, gt=0, le=1)
    """Of the machine's or cgroup's memory, for the pool, unless max_tokens is set. Touched only as used."""
    tokens_per_block: int = 32
    """A power of two, from 16 to 4,096."""
    free_gpu_memory_fraction: float = Field(0.9, gt=0, le=1)
    """Of the GPU memory that the model leaves free, for the pool. max_tokens overrides only the default."""
    max_gpu_total_bytes: Size = ByteSize(0)
    """The most bytes of KV on one device, the CPU included, with a draft model's. 0 is no limit."""
    enable_block_reuse: bool = True
    """Let later requests start from the KV of earlier ones."""
    max_attention_window: Counts | None = None
    """The keys that each layer attends to, repeated over the layers. This changes the answers."""
    host_cache_size: Size = ByteSize(0)
    """Bytes of memory for blocks that the pool evicts, such as 2e9 or 2GiB."""
    disk_cache_size: Size = ByteSize(0)
    """Bytes of disk for the blocks that memory evicts."""
    disk_cache_path: PathText | None = None
    """The folder for them. The default is the user's cache folder."""

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if self.disk_cache_path and not self.disk_cache_size:
            raise FieldError("disk_cache_path", "needs disk_cache_size")
        return self

    @field_validator("tokens_per_block")
    @classmethod
    def _check_block_size(cls, size: int) -> int:
        if not 16 <= size <= 4096 or size & (size - 1):
            raise ValueError(f"must be a power of two from 16 to 4096, not {size}")
        return size

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return refuse_unless_neutral(drop_inert(values, _INERT_KV), _MISSING_KV)


class SpeculativeConfig(Schema):
    decoding_type: Literal["NGram", "SA", "Draft_Target"] = "NGram"
    """NGram and SA draft from the sequence's own earlier text, and Draft_Target with a smaller model."""
    max_draft_len: int | None = Field(None, ge=1, le=64)
    """If set, this many tokens are drafted whenever a step has room. Unset, the length adapts."""
    speculative_model: PathText | None = None
    """For Draft_Target: a smaller model with the same tokenizer."""
    max_matching_ngram_size: int = Field(8, ge=1, le=64)
    """For NGram: the longest match looked for."""

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "speculative_model_dir" in values:
            values["speculative_model"] = values.pop("speculative_model_dir")
        if isinstance(kind := values.get("decoding_type"), str):
            values["decoding_type"] = {"AUTO": "NGram", "DraftTarget": "Draft_Target"}.get(kind, kind)
        return drop_inert(values, _INERT_SPECULATION)

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if (self.decoding_type == "Draft_Target") != bool(self.speculative_model):
            raise FieldError("speculative_model", "is needed by Draft_Target, and by nothing else")
        return self


class NGramDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["NGram", "SA"] = "NGram"


AutoDecodingConfig = SADecodingConfig = NGramDecodingConfig


class DraftTargetDecodingConfig(SpeculativeConfig):
    decoding_type: Literal["Draft_Target"] = "Draft_Target"


class CacheTransceiverConfig(Schema):
    backend: Literal["DEFAULT", "NIXL", "UCX", "MOONCAKE", "MPI"] | None = None
    """Any of them makes a worker take part in disaggregation, over samebits' own transport."""
    kv_transfer_timeout_ms: PositiveInt = Field(60_000, le=10**9)
    """How long a prompt's blocks are held for its decode worker."""
    host: str = "127.0.0.1"
    """Where it listens for other workers."""
    port: int = Field(0, ge=0, le=65535)
    """0 picks a free one."""
    advertise_host: str | None = None
    """The name by which other workers reach it. The default is host."""

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return drop_inert(values, _INERT_TRANSCEIVER)

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.host in ("", "0.0.0.0", "::") and not self.advertise_host:
            raise FieldError("advertise_host", "is needed, since other workers cannot connect to a wildcard")
        return self


class Settings(Schema):
    nullable: ClassVar[tuple[str, ...]] = ("speculative_config",)

    model: PathText = Field(min_length=1)
    """A folder, or an id on the Hugging Face hub."""
    revision: str | None = None
    """The branch, tag or commit on the hub."""
    tokenizer: PathText | None = None
    """A folder or hub id to take the tokenizer from, instead of the model's."""
    tokenizer_revision: str | None = None
    """The tokenizer's branch, tag or commit on the hub."""
    chat_template: PathText | None = None
    """A Jinja file to use instead of the model's template."""
    tool_parser: Literal["auto", "hermes", "qwen3", "llama3_json", "mistral"] = "auto"
    """How the model writes tool calls. auto reads that from the chat template."""
    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek-r1"] = "auto"
    """qwen3 looks for a thought in <think> tags; with deepseek-r1 the reply starts inside one."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: token ids in and out."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy makes random weights from config.json alone."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs. auto is the CPU, since cuda has not yet been tested on a real GPU."""
    dtype: Literal["auto", "bfloat16", "float32"] = "bfloat16"
    """Of weights, matrix inputs and KV; auto is bfloat16. Sums are always in float32."""
    quantization: Literal["none", "int8"] = "none"
    """int8 quantizes the weights as they load, and each product's inputs. It runs only on the CPU."""
    num_threads: int | None = Field(None, ge=1, le=1024)
    """The default follows the CPU affinity and the cgroup's quota. With stages, it is for each."""

    pipeline_parallel_size: int = Field(1, ge=1, le=64)
    """Stages: processes that each run some of the layers."""
    pp_partition: Counts | None = None
    """The layers in each stage. The default evens out their work, the output head included."""
    orchestrator_type: Literal["ray"] | None = None
    """ray places stages and workers on a running Ray cluster. Unset, they are local processes."""

    max_batch_size: PositiveInt = 256
    """Sequences that run at once. On a GPU the default is 1,024."""
    max_num_tokens: int = Field(512, ge=1, le=2**17)
    """Tokens in one step. Longer work is chunked. On a GPU the default is 8,192."""
    max_seq_len: int | None = Field(None, ge=2)
    """Prompt and output together. The default is the model's limit, or the pool's if lower."""
    max_queued_requests: PositiveInt = 16_384
    """HTTP requests that may wait to start. Further ones get 429."""
    max_queued_tokens: PositiveInt = 2**24
    """Prompt tokens that open HTTP requests may hold together. Further requests get 429."""
    max_response_entries: PositiveInt = 4_000_000
    """Tokens and alternatives in one unstreamed HTTP response, and in any request's prompt logprobs."""
    max_buffered_output_bytes: PositiveInt = 2**31
    """Memory for the unsent output of all HTTP requests. Above it, the request that holds the most fails."""
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    """The KV pool and its tiers."""
    disable_overlap_scheduler: bool = False
    """Wait for each step before planning the next."""
    stream_interval: PositiveInt = 1
    """Tokens in each streamed chunk after the first."""
    speculative_config: SpeculativeConfig | None = Field(default_factory=NGramDecodingConfig)
    """How tokens are drafted, as YAML: by n-grams unless set; null is off. Drafts change no bit."""
    cache_transceiver_config: CacheTransceiverConfig = Field(default_factory=CacheTransceiverConfig)
    """As YAML. With a backend, such as {backend: DEFAULT}, this worker can hand KV over and take it."""

    logprobs_mode: LogprobMode = LogprobMode.RAW
    """raw, temperature or processed, for requests that name none."""
    generation_config: Literal["trtllm", "auto"] = "trtllm"
    """auto adopts the temperature, top-k, top-p, min-p and repetition penalty in generation_config.json."""

    @field_validator("dtype")
    @classmethod
    def _resolve_dtype(cls, dtype: str) -> str:
        return "bfloat16" if dtype == "auto" else dtype

    @model_validator(mode="after")
    def _check_partition(self) -> Self:
        if self.pp_partition and len(self.pp_partition) != self.pipeline_parallel_size:
            raise FieldError("pp_partition", "needs one entry for each stage of pipeline_parallel_size")
        return self

    @property
    def has_draft_model(self) -> bool:
        return bool(self.speculative_config and self.speculative_config.speculative_model)

    @property
    def has_ray_stages(self) -> bool:
        return self.orchestrator_type == "ray" and self.pipeline_parallel_size > 1

    @property
    def plans_in_flight(self) -> int:
        if self.pipeline_parallel_size > 1:
            return self.pipeline_parallel_size
        return 1 if self.disable_overlap_scheduler else MAX_IN_FLIGHT

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() & KvCacheConfig.model_fields.keys():
            raise FieldError(key, "belongs under kv_cache_config")
        for key in values.keys() & {"host", "port", "served_model_name", "api_key", "admin_key"}:
            raise FieldError(key, f"is not a setting of the engine, but the flag --{key} of samebits serve")
        return refuse_unless_neutral(drop_inert(values, _INERT), _MISSING)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise StartupError(f"setting {explain(error.errors()[0])[1]}") from None


def known_settings() -> set[str]:
    return {*Settings.model_fields, *_INERT, *_MISSING}
