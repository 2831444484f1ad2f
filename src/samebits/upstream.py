"""The names that scripts for TensorRT-LLM import and pass, and that samebits has no use for."""

from abc import ABC, abstractmethod
from enum import StrEnum
from types import SimpleNamespace
from typing import Any

from samebits.config import drop_inert
from samebits.errors import InvalidRequestError, StartupError

_INERT_OPTIONS = frozenset(("conversation_params", "kv_cache_retention_config", "scheduling_params"))
# Memory can always be released, and comes back as it was. There are no Ray workers to extend or to share.
_INERT_FOR_TRAINERS = frozenset(
    ("enable_sleep", "per_worker_gpu_share", "ray_worker_extension_cls", "sleep_config")
)
_PLACEMENT = frozenset(("placement_bundle_indices", "placement_groups"))


def without_trainer_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a trainer gives `AsyncLLM`, less those that only place TensorRT-LLM's workers."""
    inert = _INERT_FOR_TRAINERS | _PLACEMENT
    if settings.get("placement_groups"):
        if settings.get("pipeline_parallel_size") not in (None, 1):
            raise StartupError("setting placement_groups: not supported with more than one stage")
        # The caller holds those bundles and runs beside them. Ray might have no others to give us.
        inert |= {"orchestrator_type"}
    return drop_inert(settings, inert)


def refuse_ipc_handles(weights: object) -> None:
    """TensorRT-LLM's update maps each GPU to a pickle, in base64."""
    if isinstance(weights, dict) and any(isinstance(value, str) for value in weights.values()):
        message = "weights: CUDA IPC handles are not supported; give the tensors themselves, or a folder"
        raise InvalidRequestError(message, "weights")


def check_call_options(options: dict[str, Any]) -> None:
    """The keywords of `generate` beyond our own."""
    for name in options.keys() - {"lora_request", *_INERT_OPTIONS}:
        raise TypeError(f"generate() got an unexpected keyword argument {name!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if drop_inert(given, _INERT_OPTIONS):
        raise InvalidRequestError("lora_request: not supported", "lora_request")


class LogitsProcessor(ABC):
    """A base class for those who want one. Any function with these arguments will do."""

    @abstractmethod
    def __call__(
        self, req_id: int, logits: Any, token_ids: list[list[int]], stream_ptr: None, client_id: None
    ) -> Any: ...


class _Inert(SimpleNamespace):
    """It takes any keywords. The setting that it is given to is then passed over, or refused, by name."""


class AttentionDpConfig(_Inert): ...


class BuildConfig(_Inert): ...


class QuantConfig(_Inert): ...


class CudaGraphConfig(_Inert): ...


class DynamicBatchConfig(_Inert): ...


class KvCacheRetentionConfig(_Inert): ...


class MoeConfig(_Inert): ...


class SchedulerConfig(_Inert): ...


class SleepConfig(_Inert): ...


class TorchCompileConfig(_Inert): ...


class CapacitySchedulerPolicy(StrEnum):
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
    MAX_UTILIZATION = "MAX_UTILIZATION"
    STATIC_BATCH = "STATIC_BATCH"


class ContextChunkingPolicy(StrEnum):
    EQUAL_PROGRESS = "EQUAL_PROGRESS"
    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    FORCE_CHUNK = "FORCE_CHUNK"


class ExecutorMemoryType(StrEnum):
    """The tags that free something here."""

    KV_CACHE = "kv_cache"
    MODEL_ENGINE_MAIN = "model"
    MODEL_WEIGHTS_MAIN = "model_weights"


class _MissingDrafts:
    """Scripts import every kind, and make only the one that their flags ask for."""

    def __init__(self, **settings: Any) -> None:
        instead = "use NGramDecodingConfig or DraftTargetDecodingConfig"
        raise StartupError(f"{type(self).__name__} is not supported; {instead}")


class EagleDecodingConfig(_MissingDrafts): ...


class Eagle3DecodingConfig(_MissingDrafts): ...


class MTPDecodingConfig(_MissingDrafts): ...
