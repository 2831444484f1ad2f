"""Bounds on the memory that HTTP requests hold: for each response, and for all open requests together."""

from prometheus_client import Counter

from samebits.core.sequence import Request
from samebits.engine.intake import check_entry_count
from samebits.engine.job import Job
from samebits.errors import QueueFullError
from samebits.sampling_params import SamplingParams

# A stream pauses while more tokens, or more entries, than these are waiting to be sent.
MAX_UNREAD_TOKENS, MAX_UNREAD_ENTRIES = 8192, 2**18
TOKENS_PER_SEQUENCE = 128  # The state of a sequence takes about as much memory as this many prompt tokens.
BODY_BYTES_PER_TOKEN = 8


class TokenBudget:
    """The tokens of all open requests, limited to `max_queued_tokens`. Only the event loop uses it."""

    def __init__(self, max_queued_tokens: int, refusal_counter: Counter) -> None:
        self._limit, self._refusal_counter = max_queued_tokens, refusal_counter
        self._reservations: dict[object, int] = {}
        self._total = 0

    def reserve(self, owner: object, token_count: int) -> None:
        """Raise the owner's reservation to `token_count`. A request that is alone is always accepted."""
        previous = self._reservations.get(owner, 0)
        other_count, token_count = self._total - previous, max(token_count, previous)
        if other_count and other_count + token_count > self._limit:
            self._refusal_counter.inc()
            raise QueueFullError(
                f"open requests hold {other_count} tokens and this one needs {token_count}, which exceeds "
                f"max_queued_tokens={self._limit}; try again later"
            )
        self._reservations[owner], self._total = token_count, other_count + token_count

    def release(self, owner: object) -> None:
        self._total -= self._reservations.pop(owner, 0)


def count_job_tokens(job: Job) -> int:
    """What a job holds before it generates: prompts, resumed tokens, prompt logprobs and sequences."""
    params = job.params
    return (
        sum(len(request.prompt) for request in job.requests)
        + sum(map(len, params.resume_token_ids or ()))
        + job.count_prompt_entries()
        + len(job.requests) * params.width * TOKENS_PER_SEQUENCE
    )


def limit_output(job: Job, is_streamed: bool, max_response_entries: int) -> None:
    """Set the job's bound on buffered output, or refuse a job that is certain to exceed it."""
    params = job.params
    entries_per_token, prompt_entries = 1 + (params.logprobs or 0), params.n * job.count_prompt_entries()
    if is_streamed:
        job.max_unread_tokens = min(MAX_UNREAD_TOKENS, MAX_UNREAD_ENTRIES // entries_per_token)
        if not params.is_contest:  # Beams and best_of are buffered until they finish.
            return
    min_token_count = params.width * sum(_get_min_output_length(request, params) for request in job.requests)
    check_entry_count(
        prompt_entries + min_token_count * entries_per_token, max_response_entries, "max_tokens"
    )
    token_limit = (max_response_entries - prompt_entries) // entries_per_token
    max_token_count = params.width * sum(request.max_length - len(request.prompt) for request in job.requests)
    if max_token_count > token_limit:
        job.max_buffered_tokens = token_limit


def _get_min_output_length(request: Request, params: SamplingParams) -> int:
    """`Job.max_buffered_tokens` covers the choices that generate more."""
    max_length = request.max_length - len(request.prompt)
    return max_length if params.ignore_eos or params.use_beam_search else min(max_length, params.min_tokens)
