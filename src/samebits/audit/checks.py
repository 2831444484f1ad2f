"""Each check yields pairs of answers that ought to be equal. It has prompts of its own, new to the server."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from samebits.audit.answers import Answer, Scored
from samebits.audit.prompts import most_tokens, new_prompt, new_prompts, sentences_within
from samebits.audit.subject import Subject
from samebits.bench.client import RefusedError
from samebits.errors import RequestError

type Pairs = AsyncIterator[tuple[Answer, Answer]]


@dataclass(frozen=True)
class Checks:
    """A check raises RefusedError if the server cannot run it. Differences found until then still count."""

    subject: Subject
    rng: random.Random
    num_prompts: int
    num_repeats: int
    concurrency: int

    def __post_init__(self) -> None:
        if self._most_sentences < 0:
            context, asked = self.subject.context, self.subject.max_tokens
            raise RequestError(
                f"a context of {context} tokens has no room for a prompt and {asked} more; lower --max_tokens"
            )

    @property
    def _most_sentences(self) -> int:
        return sentences_within(self.subject.room - self.subject.max_tokens - 1)  # Rescoring asks for one.

    async def repeats(self, **fields: object) -> Pairs:
        for prompt in self._prompts():
            expected = await self._warm_answer(prompt, **fields)
            for _ in range(self.num_repeats):
                yield expected, await self.subject.ask(prompt, **fields)

    def seeded_repeats(self) -> Pairs:
        return self.repeats(temperature=1, seed=self.rng.randrange(1, 2**31))

    async def cache(self) -> Pairs:
        has_hit = False
        for prompt in self._prompts():
            cold, warm = await self.subject.ask(prompt), await self.subject.ask(prompt)
            # Some servers count all KV from a prefill worker as cached, so a hit has to be a gain.
            has_hit |= (warm.cached_tokens or 0) > (cold.cached_tokens or 0)
            yield cold, warm
        if not has_hit:
            raise RefusedError("the server reported no cache hit, so no answer is known to be warm")

    async def streaming(self) -> Pairs:
        for prompt in self._prompts():
            yield await self._warm_answer(prompt), await self.subject.ask(prompt, stream=True)

    async def load(self) -> Pairs:
        prompts = self._prompts()
        alone = [await self._warm_answer(prompt) for prompt in prompts]
        for pair in zip(alone, await self._in_a_crowd(prompts), strict=True):
            yield pair

    async def cold_load(self) -> Pairs:
        """A warm prompt is hardly computed, so `load` leaves out how prompts are batched and cut."""
        prompts = self._prompts()
        for prompt, crowded in zip(prompts, await self._in_a_crowd(prompts), strict=True):
            yield await self.subject.ask(prompt), crowded

    async def rescoring(self) -> Pairs:
        if self.subject.is_chat:
            raise RefusedError("the server has no /v1/completions to score a text with")
        is_run = False
        for prompt in self._prompts():
            answer = await self.subject.ask(prompt)
            if scores := await self._rescore(prompt, answer):
                is_run = True
                # An echo may name tokens in another way, and so only their own logprobs are compared.
                pairs = zip(answer.tokens, scores, strict=True)
                yield answer, replace(answer, tokens=[Scored(a.name, b.logprob) for a, b in pairs])
        if not is_run:
            raise RefusedError(
                "the server gives no token ids, and splits each answer's text into other tokens"
            )

    async def _rescore(self, prompt: str, answer: Answer) -> list[Scored]:
        """The scores of the answer's tokens when they are part of a prompt, if they can be made so."""
        if all(token.logprob is None for token in answer.tokens):
            raise RefusedError("the server gives no logprobs")
        has_ids = answer.prompt_token_ids and len(answer.token_ids) == len(answer.tokens)
        whole = answer.prompt_token_ids + answer.token_ids if has_ids else prompt + answer.text
        echo = await self.subject.ask(whole, echo=True, max_tokens=1)
        start = len(answer.prompt_token_ids) or answer.prompt_tokens
        if start is None:
            raise RefusedError("the server does not say how many tokens a prompt has")
        scores = echo.tokens[start : start + len(answer.tokens)]
        if all(token.logprob is None for token in scores):
            raise RefusedError("the server gives no logprobs for a prompt's tokens")
        is_aligned = has_ids or [token.name for token in scores] == [token.name for token in answer.tokens]
        return scores if is_aligned and len(scores) == len(answer.tokens) else []

    def _prompts(self) -> list[str]:
        return new_prompts(self.rng, self.num_prompts, self._most_sentences)

    def _bystander(self) -> tuple[str, int]:
        """A prompt that is only there to be load, and the length of its answer."""
        size = min(self.rng.randint(1, 8), self._most_sentences)
        longest = min(2 * self.subject.max_tokens, self.subject.room - most_tokens(size))
        return new_prompt(self.rng, size), self.rng.randint(1, longest)

    async def _warm_answer(self, prompt: str, **fields: object) -> Answer:
        """The second, so that the cache is not the cause of what another check finds."""
        await self.subject.ask(prompt, **fields)
        return await self.subject.ask(prompt, **fields)

    async def _in_a_crowd(self, prompts: list[str]) -> list[Answer]:
        """The answers to the prompts, each asked among others of many lengths."""
        seats = asyncio.Semaphore(self.concurrency)

        async def ask(prompt: str, max_tokens: int) -> Answer:
            async with seats:
                return await self.subject.ask(prompt, max_tokens=max_tokens)

        requests = [(prompt, self.subject.max_tokens) for prompt in prompts]
        requests += [self._bystander() for _ in range(max(self.concurrency - len(prompts), len(prompts)))]
        order = self.rng.sample(range(len(requests)), len(requests))
        # All are awaited even if one fails, or the rest would be a load on the next check.
        replies = await asyncio.gather(*(ask(*requests[index]) for index in order), return_exceptions=True)
        answers = {}
        for index, reply in zip(order, replies, strict=True):
            if isinstance(reply, BaseException):
                raise reply
            answers[index] = reply
        return [answers[index] for index in range(len(prompts))]


CHECKS: dict[str, Callable[[Checks], Pairs]] = {
    "repeats": Checks.repeats,
    "seeded_repeats": Checks.seeded_repeats,
    "cache": Checks.cache,
    "streaming": Checks.streaming,
    "load": Checks.load,
    "cold_load": Checks.cold_load,
    "rescoring": Checks.rescoring,
}
