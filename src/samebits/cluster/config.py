"""The router's YAML file, in TensorRT-LLM's shape."""

import re
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from samebits.config import drop_inert, known_settings
from samebits.schema import FieldError, Schema, refuse_unless_neutral

_MISSING: dict[str, tuple[Any, ...]] = {"disagg_cluster": (), "schedule_style": ("context_first",)}


def _own_keys(cls: type[Schema], values: dict[str, Any], inert: tuple[str, ...]) -> dict[str, Any]:
    """Upstream's files also carry settings for workers, which ours read from their own command."""
    return drop_inert(values, frozenset((*inert, *known_settings())) - cls.model_fields.keys())


class Routing(Schema):
    type: Literal["round_robin", "load_balancing", "kv_cache_aware"] = "round_robin"

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _own_keys(cls, values, ("use_tokens", "tokens_per_block"))


class Group(Schema):
    urls: list[str] = Field(default_factory=list)
    num_instances: NonNegativeInt | None = None
    router: Routing = Field(default_factory=Routing)

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _own_keys(cls, values, ("free_gpu_memory_fraction",))

    @field_validator("urls")
    @classmethod
    def _add_scheme(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if not re.fullmatch(r"(https?://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}/?", url):
                raise ValueError(f"{url!r} is not host:port")
        return list(dict.fromkeys((url if "://" in url else f"http://{url}").rstrip("/") for url in urls))

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.num_instances not in (None, len(self.urls)):
            raise FieldError("num_instances", f"is {self.num_instances}, and there are {len(self.urls)} urls")
        return self


class Conditional(Schema):
    max_local_prefill_length: NonNegativeInt = 0


class RouterConfig(Schema):
    hostname: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    context_servers: Group = Field(default_factory=Group)
    generation_servers: Group
    conditional_disagg_config: Conditional | None = None
    max_retries: NonNegativeInt = 5
    health_interval: PositiveFloat = 0.5
    health_timeout: PositiveFloat = 5

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        inert = (
            "free_gpu_memory_fraction",
            "node_id",
            "num_workers",
            "otlp_config",
            "server_keep_alive_timeout",
        )
        return _own_keys(cls, refuse_unless_neutral(values, _MISSING), inert)

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if not self.generation_servers.urls:
            raise FieldError("generation_servers.urls", "needs at least one worker")
        if self.conditional_disagg_config and self.generation_servers.router.type != "kv_cache_aware":
            raise FieldError(
                "conditional_disagg_config", "needs the router kv_cache_aware on generation_servers"
            )
        return self
