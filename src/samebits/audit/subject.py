"""The server under audit, asked with as many of the optional fields as it takes."""

import contextlib
import sys
from dataclasses import dataclass, field

from samebits.audit.answers import Answer, read_answer
from samebits.bench.client import Body, Client, RefusedError
from samebits.errors import RequestError

NUM_ALTERNATIVES = 5  # The most that OpenAI's completions give.
GREETING = "Hello"


@dataclass
class Subject:
    client: Client
    max_tokens: int
    context: int | None = None  # In tokens, if it is known.
    overhead: int = 0  # The tokens that a chat template or a tokenizer adds to each prompt.
    is_chat: bool = False
    extras: Body = field(default_factory=dict)

    @property
    def room(self) -> int:
        """The tokens that a prompt and its answer may have together."""
        return (self.context or sys.maxsize) - self.overhead

    async def ask(self, prompt: str | list[int], **fields: object) -> Answer:
        """Greedy, unless the fields say otherwise."""
        body: Body = (
            {"messages": [{"role": "user", "content": prompt}]} if self.is_chat else {"prompt": prompt}
        )
        body |= {"max_tokens": self.max_tokens, "temperature": 0} | self.extras | fields
        try:
            response = await self.client.generate(body)
        except RefusedError as refusal:
            # Only in its lengths does such a request differ from the greeting, which the server took.
            if prompt != GREETING and fields.keys() <= {"max_tokens"}:
                raise RefusedError(f"{refusal} (if its context is too short, give --max_model_len)") from None
            raise
        if body.get("stream") and not response.is_stream:
            raise RefusedError("the server answered a request for a stream with a plain reply")
        return read_answer(event.data for event in response.events)

    async def learn_dialect(self) -> None:
        self.context = self.context or await self.client.find_context()
        self.overhead = (await self._choose_route()).prompt_tokens or 0
        wishes: list[Body] = [{"logprobs": NUM_ALTERNATIVES}, {"logprobs": 1}]
        if self.is_chat:
            wishes = [{"logprobs": True, "top_logprobs": NUM_ALTERNATIVES}, {"logprobs": True}]
        await self._adopt_first(wishes)
        await self._adopt_first([{"return_token_ids": True}])

    async def _choose_route(self) -> Answer:
        """Completions if there are any, since only they can rescore."""
        try:
            return await self.ask(GREETING, max_tokens=1)
        except RefusedError as refusal:
            self.is_chat = True
            try:
                return await self.ask(GREETING, max_tokens=1)
            except RefusedError as second:
                is_same = str(second).replace("/chat/", "/") == str(refusal)
                raise RequestError(str(refusal) if is_same else f"{refusal}; {second}") from None

    async def _adopt_first(self, wishes: list[Body]) -> None:
        for fields in wishes:
            with contextlib.suppress(RefusedError):
                await self.ask(GREETING, max_tokens=1, **fields)
                self.extras |= fields
                return
