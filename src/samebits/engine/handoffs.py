"""What `disaggregated_params` do to a request on its way in, and the handoff on its way out.

Disaggregation is a remote prefix hit. A `context_only` request is an ordinary one of one token that
leaves a lease; a `generation_only` request is an ordinary one that knows a peer to fetch from.
"""

import secrets

from samebits.core.lease import LeaseTerms
from samebits.core.sequence import Request
from samebits.disaggregated_params import DisaggregatedParams
from samebits.engine.job import Job
from samebits.engine.model_info import ModelInfo
from samebits.errors import InvalidRequestError
from samebits.sampling_params import SamplingParams
from samebits.transfer.handoff import Handoff

_FIELD = "disaggregated_params"


class Role:
    """The part that one call plays: prefill, decode, or both as usual."""

    def __init__(self, model: ModelInfo, given: list[DisaggregatedParams] | None, num_prompts: int) -> None:
        kinds = {entry.request_type for entry in given or ()} - {"context_and_generation"}
        self._is_private = not model.settings.kv_cache_config.enable_block_reuse
        self._num_prompts, self._identity = num_prompts, model.identity.parts
        self._first_lease_id: int | None = None
        self._handoffs: list[Handoff] = []
        if not (given and kinds):
            return
        if not model.exchange:
            raise InvalidRequestError(
                f"{_FIELD}: this worker needs a backend in cache_transceiver_config", _FIELD
            )
        if kinds == {"context_only"}:
            if given[0].opaque_state:
                raise InvalidRequestError(
                    f"{_FIELD}.request_type: a handoff is sent on as generation_only", _FIELD
                )
            # Below 2^53, so that it survives any JSON library.
            chosen = given[0].disagg_request_id
            self._first_lease_id = secrets.randbits(52) if chosen is None else chosen
        elif kinds == {"generation_only"} and len(given) == num_prompts:
            self._handoffs = [model.exchange.accept(entry.opaque_state) for entry in given]
        else:
            raise InvalidRequestError(
                f"{_FIELD}: generation_only needs a list with one for each prompt", _FIELD
            )

    def adapt(self, params: SamplingParams) -> SamplingParams:
        """A prefill reports the first token of every sample or beam."""
        if self._first_lease_id is None:
            return params
        if params.resume_token_ids:
            raise InvalidRequestError("resume_token_ids: send them with generation_only", "resume_token_ids")
        return params.model_copy(update={"n": params.width})

    def seed(self, index: int) -> int | None:
        return self._handoffs[index].seed if self._handoffs else None

    def assign(self, request: Request, index: int) -> None:
        if self._handoffs:
            handoff = self._handoffs[index]
            request.peer = handoff if handoff.identity == self._identity else None
            request.owner = handoff.lease_id if handoff.is_private else ""
        elif self._first_lease_id is not None:
            request.lease = LeaseTerms(self._first_lease_id + index, self._num_prompts - 1 - index)
            request.owner = request.lease.id if self._is_private else ""
            request.max_length = min(request.max_length, len(request.prompt) + 1)


def hand_off(model: ModelInfo, job: Job, index: int) -> DisaggregatedParams | None:
    """The handoff of one prompt of a finished job. Its logprobs are left as Token records."""
    request, n = job.requests[index], job.params.n
    if not (request.lease and model.exchange):
        return None
    firsts = [
        job.first_tokens[choice] for choice in range(index * n, (index + 1) * n) if choice in job.first_tokens
    ]
    return DisaggregatedParams(
        request_type="context_only",
        first_gen_tokens=[token.id for token in firsts],
        first_gen_log_probs=None if job.params.logprobs is None else firsts,
        first_gen_cum_log_probs=[token.logprob for token in firsts] if request.search else None,
        ctx_request_id=request.lease.id,
        disagg_request_id=request.lease.id,
        opaque_state=model.exchange.issue(request.lease.id, job.seeds[index], request.owner != ""),
    )
