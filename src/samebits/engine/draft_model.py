"""Drafts with a smaller model, which runs on a private instance of the same loop.

Each round is an ordinary request whose prompt is the target's text so far, so the prefix cache is
all the KV handling that it needs. It draws with the target's noise, and so tends to draw the same.
"""

import logging
from dataclasses import replace
from weakref import WeakKeyDictionary

from samebits.backends.lending import Lender, Part
from samebits.core.plan import Report
from samebits.core.sequence import Request, Sequence
from samebits.core.speculation import MAX_STRENGTH
from samebits.engine.job import Job
from samebits.engine.loop import Loop
from samebits.errors import without_message
from samebits.sampling_params import SamplingParams
from samebits.text.detokenizer import Detokenizer, TextRules

logger = logging.getLogger(__name__)

CATCH_UP_TOKENS = 256  # In one round, so that reading a long prompt does not stall the streams.
_NO_RULES = TextRules(lambda _: b"")


class DraftModel:
    def __init__(self, loop: Loop, runner: Lender, max_seq_len: int, cost: float) -> None:
        self._loop, self._runner, self._max_seq_len, self.cost = loop, runner, max_seq_len, cost
        self._params = SamplingParams()
        self._has_failed = False
        self._last_round: WeakKeyDictionary[Sequence, Sequence] = WeakKeyDictionary()

    def strength(self, sequence: Sequence, least: int) -> int:
        return MAX_STRENGTH // 2 if len(sequence.tokens) < self._max_seq_len and not self._has_failed else 0

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        try:
            rounds = self._run(wanted)
        except Exception as error:
            logger.error("The draft model has failed, and drafts no more\n%s", without_message(error))
            self._has_failed, rounds = True, {}
        return [
            [token.id for token in rounds[target].records] if target in rounds else [] for target, _ in wanted
        ]

    def release(self, part: Part, keep: bool) -> None:
        """Its weights are always kept, since no update would bring them back."""
        if part == "kv_cache":
            self._loop.forget_prefixes()
        self._runner.release(part, keep=True)

    def restore(self, part: Part) -> None:
        self._runner.restore(part)

    def close(self) -> None:
        self._loop.close("", is_sound=True)

    def _run(self, wanted: list[tuple[Sequence, int]]) -> dict[Sequence, Sequence]:
        geometry, job, rounds = self._loop.cache.geometry, Job(self._params, None), {}
        job.name = "of the draft model"
        allowance, num_blocks = CATCH_UP_TOKENS, geometry.num_blocks
        for target, count in wanted:
            # Those that do not fit draft nothing, or they would evict each other at every round.
            num_blocks -= geometry.most_held(len(target.tokens) + count) + 2 * len(geometry.windows)
            if allowance <= 0 or (num_blocks < 0 and job.requests):
                break
            shadow = self._shadow(target, len(target.tokens), count)
            known = self._loop.cache.look_up(shadow).num_tokens
            if len(target.tokens) - known <= allowance:
                rounds[target] = shadow
            else:
                shadow = self._shadow(target, known + allowance, 1)
            allowance -= len(shadow.tokens) - known
            self._last_round[target] = shadow
            job.add_request(shadow.request)
        self._loop.add(job)
        while self._loop.iterate():
            pass
        return rounds

    def _shadow(self, target: Sequence, length: int, count: int) -> Sequence:
        sampling = replace(target.request.sampling, report=Report.NOTHING, num_top=0)
        # The hash is that of all the target's tokens. The sample after a shorter prefix is discarded.
        max_length = min(length + count, self._max_seq_len)
        request = Request(target.tokens[:length], sampling, max_length, prompt_hash=target.token_hash)
        request.cache_salt = target.request.cache_salt
        shadow = Sequence(request, Detokenizer(_NO_RULES))
        shadow.index = target.index
        if last := self._last_round.get(target):
            shadow.tail_at = min(len(last.request.prompt), length)
            shadow.keys = last.keys[: shadow.tail_at // self._loop.cache.geometry.block_size]
        return shadow
