"""The routes of the controls. A worker carries them out, and a router passes them to its workers."""

import logging
from abc import abstractmethod
from typing import Any, ClassVar

from fastapi import APIRouter, Request
from pydantic import Field, StrictInt

from samebits.engine.controls import Controls, InFlight
from samebits.engine.interlude import Settle
from samebits.errors import InvalidRequestError, renaming
from samebits.schema import FieldError, Schema
from samebits.server.bodies import read_body
from samebits.server.served import served

logger = logging.getLogger(__name__)
routes = APIRouter()

_NO_TRANSFER = "CUDA IPC and NCCL are not supported; save safetensors, and send weight_dir to /update_weights"
# What prime-rl and TRL call. TRL asks for the world's size first, and is stopped before it waits for NCCL.
_MISSING = {
    "/finish_weight_update": _NO_TRANSFER,
    "/get_world_size": _NO_TRANSFER,
    "/init_broadcaster": _NO_TRANSFER,
    "/init_weight_transfer_engine": _NO_TRANSFER,
    "/load_lora_adapter": "LoRA is not supported; merge the adapter, and send weight_dir to /update_weights",
    "/start_weight_update": _NO_TRANSFER,
}


class Control(Schema):
    """What one route asks for. Its fields are the body's."""

    path: ClassVar[str]

    @abstractmethod
    def apply(self, controls: Controls) -> None: ...


class Update(Control):
    path = "/update_weights"

    weight_dir: str = Field(min_length=1, max_length=4096)
    weight_version: str | StrictInt | None = None
    in_flight: InFlight = "recompute"
    partial: bool = False

    @classmethod
    def translate(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name in values.keys() & {"weights", "update_info"}:  # TensorRT-LLM's and vLLM's bodies.
            raise FieldError(name, _NO_TRANSFER)
        return values

    def apply(self, controls: Controls) -> None:
        with renaming(weights="weight_dir"):
            controls.update_weights(self.weight_dir, self.weight_version, self.in_flight, self.partial)


class Pause(Control):
    path = "/pause"

    mode: Settle = "keep"
    clear_cache: bool = False

    def apply(self, controls: Controls) -> None:
        controls.pause(self.mode, self.clear_cache)


class Resume(Control):
    path = "/resume"

    def apply(self, controls: Controls) -> None:
        controls.resume()


class Recompute(Control):
    path = "/recompute_active_requests"

    def apply(self, controls: Controls) -> None:
        controls.recompute()


class ResetPrefixCache(Control):
    path = "/reset_prefix_cache"

    def apply(self, controls: Controls) -> None:
        controls.reset_prefix_cache()


class ReleaseMemory(Control):
    path = "/release_memory"

    tags: list[str] | None = None
    discard_weights: bool = False

    def apply(self, controls: Controls) -> None:
        controls.release_memory(self.tags, self.discard_weights)


class ResumeMemory(Control):
    path = "/resume_memory"

    tags: list[str] | None = None

    def apply(self, controls: Controls) -> None:
        controls.resume_memory(self.tags)


# These need the admin key. A refusal does not, so that a trainer without one still learns the reason.
BY_PATH: dict[str, type[Control]] = {control.path: control for control in Control.__subclasses__()}


@routes.post(Update.path)
@routes.post(Pause.path)
@routes.post(ReleaseMemory.path)
@routes.post(ResumeMemory.path)
async def control(request: Request) -> Any:
    """vLLM's clients put options in the query, and TensorRT-LLM's in the body. The query wins."""
    kind, query = BY_PATH[request.scope["path"]], request.query_params
    options = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
    return await served(request).control(
        await read_body(request, lambda body: kind.parse(body | options), is_optional=True)
    )


@routes.post(Resume.path)
async def resume(request: Request) -> Any:
    return await served(request).control(Resume())


@routes.post(Recompute.path)
async def recompute(request: Request) -> Any:
    return await served(request).control(Recompute())


@routes.post(ResetPrefixCache.path)
async def reset_prefix_cache(request: Request, reset_running_requests: bool = False) -> Any:
    return await served(request).control(Recompute() if reset_running_requests else ResetPrefixCache())


async def refuse(request: Request) -> None:
    path = request.scope["path"]
    message = f"{path}: {_MISSING[path]}"
    logger.warning("%s", message)  # prime-rl passes over the error of /init_broadcaster.
    raise InvalidRequestError(message)


for _path in _MISSING:
    routes.add_api_route(_path, refuse, methods=["GET", "POST"], include_in_schema=False)
