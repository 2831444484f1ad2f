"""Logits processors: the user's code, run between a step's logits and a second call that draws."""

import math
from collections.abc import Mapping

from samebits.core.plan import NO_TOKEN, Runner, Token
from samebits.core.scheduler import Scheduler
from samebits.core.sequence import Request
from samebits.engine.job import Job
from samebits.text.detokenizer import ALL_BANNED


def redraw_processed(
    scheduler: Scheduler, runner: Runner, jobs: Mapping[Request, Job], outcomes: list[Token]
) -> None:
    """Replace, in the outcomes of the oldest step, the draws of the requests that have processors."""
    index = -1
    for sequence, _, chunk, _ in scheduler.in_flight[0].entries:
        index += len(chunk.reads)
        if sequence.finished or not chunk.reads or chunk.reads[-1].target != NO_TOKEN:
            continue
        job, raw = jobs[sequence.request], outcomes[index].logits
        if not job.params.logits_processor or outcomes[index].id == NO_TOKEN:
            continue
        edited = raw.copy()
        try:
            for processor in job.params.logits_processor:
                returned = processor(job.number, edited, [sequence.tokens.tolist()], None, None)
                if getattr(returned, "shape", None) == edited.shape:
                    edited[:] = returned
        except BaseException as error:  # Whatever it is, it must not end the engine's thread.
            job.cause = error
            scheduler.abort(sequence.request, f"its logits processor raised {type(error).__name__}")
            continue
        token = runner.redraw(chunk.reads[-1], sequence.tokens, raw, edited)
        if token.id == NO_TOKEN and edited.max() < math.inf:  # The logits are sound, unless they hold NaN.
            scheduler.abort(sequence.request, ALL_BANNED)
        keeps = chunk.reads[-1].position in sequence.request.kept_logits
        outcomes[index] = token._replace(weights=outcomes[index].weights, logits=raw if keeps else None)
