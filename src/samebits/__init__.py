"""An LLM serving engine that gives the same tokens and logprob bits under any load."""

import importlib
from typing import TYPE_CHECKING

from samebits.version import VERSION

if TYPE_CHECKING:
    from samebits.config import (
        AutoDecodingConfig,
        CacheTransceiverConfig,
        DraftTargetDecodingConfig,
        KvCacheConfig,
        NGramDecodingConfig,
        SADecodingConfig,
    )
    from samebits.disaggregated_params import DisaggregatedParams
    from samebits.errors import (
        ConflictError,
        EngineStoppedError,
        InvalidRequestError,
        RequestError,
        SamebitsError,
        StartupError,
    )
    from samebits.llm import LLM, AsyncLLM
    from samebits.outputs import CompletionOutput, Logprob, RequestOutput
    from samebits.sampling_params import GuidedDecodingParams, LogprobMode, SamplingParams
    from samebits.upstream import (
        AttentionDpConfig,
        BuildConfig,
        CapacitySchedulerPolicy,
        ContextChunkingPolicy,
        CudaGraphConfig,
        DynamicBatchConfig,
        Eagle3DecodingConfig,
        EagleDecodingConfig,
        ExecutorMemoryType,
        KvCacheRetentionConfig,
        LogitsProcessor,
        MoeConfig,
        MTPDecodingConfig,
        QuantConfig,
        SchedulerConfig,
        SleepConfig,
        TorchCompileConfig,
    )

__version__ = VERSION

__all__ = [
    "LLM",
    "AsyncLLM",
    "AttentionDpConfig",
    "AutoDecodingConfig",
    "BuildConfig",
    "CacheTransceiverConfig",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ConflictError",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DisaggregatedParams",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "EngineStoppedError",
    "ExecutorMemoryType",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "LogitsProcessor",
    "Logprob",
    "LogprobMode",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SADecodingConfig",
    "SamebitsError",
    "SamplingParams",
    "SchedulerConfig",
    "SleepConfig",
    "StartupError",
    "TorchCompileConfig",
]

_HOMES = ("errors", "disaggregated_params", "sampling_params", "config", "upstream", "outputs", "llm")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        """Names load on first use, so the command can handle Ctrl-C before its slow imports begin."""
        for home in _HOMES if name in __all__ else ():
            if found := getattr(importlib.import_module(f"samebits.{home}"), name, None):
                return found
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
