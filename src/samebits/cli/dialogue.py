"""A conversation that forgets its oldest turns in order to fit the context."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from samebits.conversation import Conversation
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.llm import LLM
from samebits.outputs import RequestOutput
from samebits.sampling_params import SamplingParams

type Message = dict[str, Any]


class TooLongError(SamebitsError):
    """A message does not fit even by itself."""


class Dialogue:
    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        assert llm.args.max_seq_len
        self.turns: list[tuple[Message, Message]] = []  # Each question, with its answer.
        self._llm, self._params, self._context = llm, params, llm.args.max_seq_len
        self._opening = [{"role": "system", "content": system}] if system else []
        self._room = min(params.max_tokens or self._context, self._context // 4)  # Kept for the answer.

    @contextlib.contextmanager
    def ask(self, text: str, note: Callable[[str], None]) -> Iterator[Iterator[str]]:
        """The answer's pieces. Leaving early stops it, and the conversation keeps what was read."""
        question = {"role": "user", "content": text}
        result, num_dropped = self._start(question)
        output = result.outputs[0]
        if num_dropped:
            note(
                f"Forgot the oldest {num_dropped} of {len(self.turns)} turns, to fit {self._context} tokens."
            )
            del self.turns[:num_dropped]
        try:
            yield (output.text_diff for _ in result)
        finally:
            result.abort()
            if output.text:
                self.turns.append((question, output.message or {"role": "assistant", "content": output.text}))
        if output.finish_reason == "length":
            is_limit = output.length == self._params.max_tokens
            note(
                "Cut off by --max_tokens."
                if is_limit
                else f"Cut off: the context holds {self._context} tokens."
            )

    def _start(self, question: Message) -> tuple[RequestOutput, int]:
        """The request that keeps the most turns, and how many it leaves out."""
        for num_dropped in range(len(self.turns) + 1):
            kept = [message for turn in self.turns[num_dropped:] for message in turn]
            if result := self._submit([*self._opening, *kept, question]):
                if not kept or len(result.prompt_token_ids) + self._room <= self._context:
                    return result, num_dropped
                result.abort()
        raise TooLongError(f"That message does not fit in the context of {self._context} tokens.")

    def _submit(self, messages: list[Message]) -> RequestOutput | None:
        prompt = Conversation.parse({"messages": messages})
        try:
            return self._llm.generate_async(prompt, self._params, streaming=True)
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
        return None
