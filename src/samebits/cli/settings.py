"""Settings from the command line: a flag for each field of the schema, over a YAML file."""

from collections.abc import Iterable, Iterator
from enum import EnumType
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from samebits.cli.yaml_files import locate, parse_yaml, read_yaml
from samebits.config import KvCacheConfig, Settings, known_settings
from samebits.errors import StartupError
from samebits.schema import path_in

_KV_PREFIX = "kv_cache_"
_YAML_FLAGS = ("speculative_config", "cache_transceiver_config")
_SWITCHES = ("enable_", "gather_", "print_", "return_", "trust_", "use_")
# TensorRT-LLM's other spellings.
_ALIASES = {
    "context_parallel_size": ["cp_size"],
    "kv_cache_free_gpu_memory_fraction": ["free_gpu_memory_fraction"],
    "moe_cluster_parallel_size": ["cluster_size"],
    "moe_expert_parallel_size": ["ep_size"],
    "pipeline_parallel_size": ["pp_size"],
    "revision": ["hf_revision"],
    "tensor_parallel_size": ["tp_size"],
}


def _metavar(field: FieldInfo) -> str:
    kind: Any = field.annotation
    choices = get_args(kind) if get_origin(kind) is Literal else kind if isinstance(kind, EnumType) else ()
    return "|".join(choices) or "VALUE"


def flag_fields() -> Iterator[tuple[str, FieldInfo]]:
    for name, field in Settings.model_fields.items():
        if name == "kv_cache_config":
            yield from ((_KV_PREFIX + inner, info) for inner, info in KvCacheConfig.model_fields.items())
        elif name != "model":
            yield name, field


def _spellings(name: str) -> list[str]:
    return [f"--{spelling}" for spelling in (name, *_ALIASES.get(name, ()))]


def setting_options() -> list[click.Parameter]:
    """Values stay text, and the schema parses them as it does a file's."""
    file_help = "A YAML file of settings. Flags beat it."
    set_help = "One setting, such as kv_cache_config.max_tokens=4096. It beats other flags."
    options: list[click.Parameter] = [
        click.Option(["--config", "--extra_llm_api_options"], metavar="FILE", help=file_help),
        click.Option(["--set", "assignments"], metavar="KEY=YAML", multiple=True, help=set_help),
    ]
    for name, field in flag_fields():
        text = f"{field.description}" + (
            "" if field.default is None or field.default_factory else f"  [default: {field.default}]"
        )
        if field.annotation is bool:
            options.append(click.Option([f"--{name}/--no_{name}"], default=None, help=text))
        else:
            options.append(click.Option(_spellings(name), metavar=_metavar(field), help=text))
    return options + _upstream_options()


def _upstream_options() -> list[click.Parameter]:
    """Flags for TensorRT-LLM's other keys, which the schema then passes over or refuses by name."""
    options: list[click.Parameter] = [
        click.Option(["--telemetry/--no_telemetry"], hidden=True, expose_value=False)  # There is none.
    ]
    for name in sorted(known_settings() - Settings.model_fields.keys() | {"kv_cache_dtype"}):
        if name.startswith(_SWITCHES):
            options.append(click.Option([f"--{name}/--no_{name}"], default=None, hidden=True))
        else:
            options.append(click.Option(_spellings(name), type=parse_yaml, hidden=True))
    return options


def read_settings(
    model: str | None, config: str | None = None, assignments: Iterable[str] = (), **flags: Any
) -> Settings:
    if config == "":
        raise StartupError("--config is empty")
    values = read_yaml(Path(config)) if config else {}
    overrides = [*_from_flags({"model": model, **flags}), *map(_from_assignment, assignments)]
    for path, value in overrides:
        _assign(values, path, value)
    if not values.get("model"):
        raise StartupError("name a MODEL: a folder, or an id on the Hugging Face hub")
    try:
        return Settings.parse(values)
    except StartupError as error:
        at_fault = path_in(error)
        is_overridden = any(f"{at_fault}.".startswith(f"{path}.") for path, _ in overrides)
        if config and not is_overridden and (place := locate(Path(config), at_fault)):
            raise StartupError(f"{place}: {error}") from None
        raise


def llm_arguments(model: str | None, **flags: Any) -> dict[str, Any]:
    """What is unset stays so, since some defaults depend on the device."""
    return read_settings(model, **flags).model_dump(mode="json", exclude_unset=True)


def _from_flags(flags: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in flags.items():
        if value is not None:
            path = name.replace(_KV_PREFIX, "kv_cache_config.")
            yield path, parse_yaml(value, f"--{name}") if name in _YAML_FLAGS else value


def _from_assignment(assignment: str) -> tuple[str, Any]:
    path, equals, text = assignment.partition("=")
    if not equals:
        raise StartupError(f"--set {assignment}: must have the form key=value")
    return path, parse_yaml(text, f"--set {path}")


def _assign(values: dict[str, Any], path: str, value: Any) -> None:
    *sections, key = path.split(".")
    for name in sections:
        values[name] = values.get(name) or {}
        if not isinstance(values := values[name], dict):
            raise StartupError(f"setting {name}: has no keys, so {path} cannot be set")
    values[key] = value
