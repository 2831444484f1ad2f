"""The Python API: generation, and the controls that a trainer needs, blocking or awaitable."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable
from collections.abc import Generator as Steps
from typing import Any, Concatenate, Self

from samebits.engine.controls import InFlight
from samebits.engine.interlude import Settle
from samebits.engine.updates import NewWeights
from samebits.errors import InvalidRequestError
from samebits.generator import Generator
from samebits.upstream import refuse_ipc_handles


class LLM(Generator):
    """A model behind a running engine. Any thread may use it. `docs/settings.md` has the settings."""

    def update_weights(
        self,
        weights: NewWeights,
        weight_version: str | int | None = None,
        in_flight: InFlight = "recompute",
        partial: bool = False,
    ) -> str:
        """Take a folder, or a mapping or iterator of named tensors, all or nothing. Return the version."""
        refuse_ipc_handles(weights)
        return self._controls.update_weights(weights, weight_version, in_flight, partial).version

    def pause_generation(self, mode: Settle = "keep", clear_cache: bool = False) -> None:
        """Open requests are kept, waited for or cancelled. New ones wait for `resume_generation`."""
        self._controls.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._controls.resume()

    def recompute_active_requests(self) -> None:
        """Drop all KV. Open requests keep their tokens, and compute it again."""
        self._controls.recompute()

    def reset_prefix_cache(self) -> None:
        self._controls.reset_prefix_cache()

    def release(self, tags: Iterable[str] | None = None, discard_weights: bool = False) -> None:
        """Free the memory of `kv_cache`, `weights` or both. Requests wait until `resume`."""
        self._controls.release_memory(tags, discard_weights)

    def resume(self, tags: Iterable[str] | None = None) -> None:
        self._controls.resume_memory(tags)


def _awaitable[**Arguments, Result](
    control: Callable[Concatenate[Any, Arguments], Result],
) -> Callable[Concatenate[Any, Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(control)
    async def call(llm: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        async with llm._turn:  # So that they take effect in the order in which they were called.
            return await asyncio.to_thread(control, llm, *arguments, **options)

    return call


class AsyncLLM(Generator):
    """The same engine, with controls that are awaited. It may itself be awaited, as TensorRT-LLM's is."""

    update_weights = _awaitable(LLM.update_weights)
    pause_generation = _awaitable(LLM.pause_generation)
    resume_generation = _awaitable(LLM.resume_generation)
    recompute_active_requests = _awaitable(LLM.recompute_active_requests)
    reset_prefix_cache = _awaitable(LLM.reset_prefix_cache)
    release = _awaitable(LLM.release)
    resume = _awaitable(LLM.resume)

    async def collective_rpc(self, method: str, *, unique_reply_rank: int | None = None) -> list[None]:
        """The methods of TensorRT-LLM's workers that have a meaning here, with the replies of one rank."""
        methods = {"reset_prefix_cache": self.reset_prefix_cache, "wait_for_engine_idle": self._wait_for_idle}
        if method not in methods:
            known = " and ".join(methods)
            raise InvalidRequestError(f"method: {method!r} is not supported; only {known} are", "method")
        await methods[method]()
        return [None]

    @_awaitable
    def _wait_for_idle(self) -> None:
        state = self._controls.state()
        if not (state["paused"] or state["released"] or state["needs_weights"]):  # Or no step is running.
            self._controls.pause("wait", clear_cache=False)
            self._controls.resume()

    @functools.cached_property
    def _turn(self) -> asyncio.Lock:
        return asyncio.Lock()

    def __await__(self) -> Steps[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.shutdown)
