"""Generation from Python."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Number
from typing import Any, Self

from samebits.config import Settings
from samebits.conversation import Conversation
from samebits.disaggregated_params import DisaggregatedParams
from samebits.engine.intake import make_job
from samebits.engine.job import Job
from samebits.engine.startup import start_engine
from samebits.errors import InvalidRequestError
from samebits.outputs import RequestOutput
from samebits.progress import Bar
from samebits.sampling_params import Placement, SamplingParams
from samebits.upstream import check_call_options, without_trainer_keys

type Prompt = str | Sequence[int] | Mapping[str, Any] | Conversation
type Params = SamplingParams | Mapping[str, Any] | None
type Handoff = DisaggregatedParams | Mapping[str, Any] | None


class Generator:
    """What `LLM` and `AsyncLLM` have in common: all but the controls."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        settings = without_trainer_keys({"model": model, **settings})
        self._engine, self._model, self._controls = start_engine(Settings.parse(settings))
        weakref.finalize(self, self._engine.stop)
        self.args = self._model.settings
        self.sampling_defaults = dict(self._model.sampling_defaults)
        self.tokenizer = self._model.tokenizer

    @property
    def fingerprint(self) -> str:
        return self._controls.weights.fingerprint

    @property
    def weight_version(self) -> str:
        return self._controls.weights.version

    def generate(
        self,
        inputs: Prompt | Iterable[Prompt],
        sampling_params: Params | Sequence[Params] = None,
        use_tqdm: bool = True,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        priority: float | Sequence[float] | None = None,
        disaggregated_params: Handoff | Sequence[Handoff] = None,
        **upstream: Any,
    ) -> Any:
        """One prompt gives one RequestOutput, and a list gives a list.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`. Each option is
        one value for all prompts, or a list with one for each.
        """
        check_call_options(upstream)
        prompts: Any = inputs if isinstance(inputs, str | Mapping) else _as_list(inputs)
        single = not isinstance(prompts, list) or (bool(prompts) and isinstance(prompts[0], Number))
        results = self._run(
            [prompts] if single else prompts,
            use_tqdm,
            sampling_params=sampling_params,
            cache_salt=cache_salt,
            priority=priority,
            disaggregated_params=disaggregated_params,
        )
        return results[0] if single else results

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: Params = None,
        streaming: bool = False,
        *,
        cache_salt: str | None = None,
        priority: float | None = None,
        disaggregated_params: Handoff = None,
        **upstream: Any,
    ) -> RequestOutput:
        """Validate and submit one prompt, and return at once."""
        check_call_options(upstream)
        job, result = self._prepare(
            inputs,
            streaming,
            sampling_params,
            cache_salt=cache_salt,
            priority=priority,
            disaggregated_params=disaggregated_params,
        )
        self._engine.submit(job)
        return result

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params | Sequence[Params] = None,
        use_tqdm: bool = True,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        priority: float | Sequence[float] | None = None,
        disaggregated_params: Handoff | Sequence[Handoff] = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> Any:
        """Like `generate`, for one list of messages or a list of such lists. Outputs have a `message`."""
        single = not (
            isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        )
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
        }
        chats = [
            Conversation.parse({"messages": chat, **options}) for chat in ([messages] if single else messages)
        ]
        results = self._run(
            chats,
            use_tqdm,
            sampling_params=sampling_params,
            cache_salt=cache_salt,
            priority=priority,
            disaggregated_params=disaggregated_params,
        )
        return results[0] if single else results

    def get_stats(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """One record for each step since the last call, up to the latest 1,000. It never waits."""
        return self._engine.stats.take()

    def shutdown(self) -> None:
        """Fail the requests that are still running, and free the model."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _run(self, prompts: list[Any], use_tqdm: bool, **options: Any) -> list[RequestOutput]:
        columns = {name: _for_each(option, len(prompts), name) for name, option in options.items()}
        # Everything is validated before anything runs, so a bad prompt leaves no work behind.
        prepared = []
        for index, prompt in enumerate(prompts):
            try:
                prepared.append(
                    self._prepare(prompt, False, **{name: columns[name][index] for name in columns})
                )
            except InvalidRequestError as error:
                if len(prompts) > 1:
                    error.add_note(f"This is prompt {index} of {len(prompts)}, counting from 0.")
                raise
        self._engine.submit(*(job for job, _ in prepared))
        try:
            with Bar(prepared, "Generating", unit="prompt", disable=not use_tqdm) as progress:
                return [result.result() for _, result in progress]
        finally:
            for job, _ in prepared:  # After Ctrl-C or an error, nobody will read the rest.
                self._engine.abort(job)

    def _prepare(
        self, inputs: Any, streaming: bool, sampling_params: Params, **placement: Any
    ) -> tuple[Job, RequestOutput]:
        if not isinstance(sampling_params, SamplingParams | Mapping | None):
            raise InvalidRequestError(
                "sampling_params: must be a SamplingParams or a dict", "sampling_params"
            )
        if not isinstance(sampling_params, SamplingParams):
            sampling_params = SamplingParams(**sampling_params or {})
        prompt = inputs if isinstance(inputs, Conversation) else _text_or_ids(inputs)
        job = make_job(self._model, [prompt], sampling_params, Placement.parse(placement), streaming)
        # The bound method keeps this LLM, and so the engine, alive for as long as the request runs.
        return job, RequestOutput(job, self._model, self._abort)

    def _abort(self, job: Job) -> None:
        self._engine.abort(job)


def _as_list(inputs: Any) -> Any:
    if hasattr(inputs, "tolist"):  # NumPy and PyTorch.
        return inputs.tolist()
    return list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, bytes) else inputs


def _text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        for key in ("multi_modal_data", "multi_modal_embeddings", "query", "query_token_ids"):
            if prompt.get(key) is not None:
                raise InvalidRequestError(f"{key}: not supported", key)
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return prompt
    ids = _as_list(prompt)
    if not isinstance(ids, list) or not all(issubclass(kind, Integral) for kind in set(map(type, ids))):
        message = "prompt: must be text, token ids, or a dict with prompt or prompt_token_ids"
        raise InvalidRequestError(message, "prompt")
    return ids


def _for_each(option: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(option, list | tuple):
        return [option] * count
    if len(option) != count:
        raise InvalidRequestError(f"{name}: there are {len(option)} for {count} prompts", name)
    return option
