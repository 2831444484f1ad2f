"""Takes in the outcomes of a step: scores, tokens, verdicts on drafts, and beams' candidates."""

import itertools
from array import array
from typing import cast

from samebits.core.beams import BeamSearch
from samebits.core.plan import NO_TOKEN, Read, Token
from samebits.core.roster import Roster
from samebits.core.sequence import Sequence
from samebits.core.speculation import Speculator
from samebits.core.step import Entry, Step

MAX_UNPACKED_ALTERNATIVES = 2


def apply_step(roster: Roster, speculator: Speculator | None, step: Step, outcomes: list[Token]) -> None:
    roster.cache.pool.complete(step.plan.number)
    remaining = iter(outcomes)
    for entry in step.entries:
        tokens = list(itertools.islice(remaining, len(entry.chunk.reads)))
        if not entry.sequence.finished:
            _apply_entry(roster, speculator, entry, tokens)


def _apply_entry(roster: Roster, speculator: Speculator | None, entry: Entry, tokens: list[Token]) -> None:
    sequence, epoch, chunk, draft = entry
    request, num_kept = sequence.request, 0
    for read, token in zip(chunk.reads, tokens, strict=True):
        if token.id == NO_TOKEN:
            unusable = f"the logits at position {read.position} hold NaN or infinity, or no finite logit"
            roster.abort(request, sequence.watcher.dead_end() or unusable)
            return
        _record(roster, sequence, read, token)
        if draft:
            # The target draws as it always does. A draft only saves time while it equals that draw.
            if sequence.ending or num_kept == len(draft.tokens) or token.id != draft.tokens[num_kept]:
                break
            num_kept += 1

    end = chunk.start + len(chunk.tokens)
    if draft and speculator:
        speculator.observe(draft, num_kept)
        roster.totals.accepted_tokens += num_kept
        sequence.num_pending, end = 0, chunk.start + 1 + num_kept
    # KV counts only in the blocks that it was written to. A token counts regardless.
    if epoch == sequence.epoch:
        roster.cache.confirm(sequence, end)
        sequence.num_planned = end if draft else sequence.num_planned
    if chunk.reads and chunk.reads[0].target != NO_TOKEN:
        roster.cache.scores.keep(sequence, chunk.reads[0].position)
        for sibling in request.sequences:
            roster.finish_if_done(sibling)
    if request.lease and not request.has_leased and end >= len(request.prompt):
        roster.grant_lease(sequence, request.lease)
    roster.finish_if_done(sequence)
    if request.search and all(beam.outcome for beam in request.sequences):
        _advance_search(roster, request.search, request.sequences)
    if not (sequence.tables or sequence.finished):  # It was paused or preempted with this step in flight.
        sequence.release_prompt()


def _record(roster: Roster, sequence: Sequence, read: Read, token: Token) -> None:
    if len(token.top_ids) > MAX_UNPACKED_ALTERNATIVES:
        token = _pack_alternatives(token)
    if read.target != NO_TOKEN:
        sequence.request.scores.append(token)
        return
    sequence.num_pending -= 1
    roster.totals.generated_tokens += 1
    roster.changed[sequence] = None
    if sequence.request.search:
        sequence.outcome = token
    else:
        sequence.records.append(token)
        sequence.append(token.id)


def _pack_alternatives(token: Token) -> Token:
    """Arrays take 8 bytes for an alternative, and lists about 70. Logprobs are fp32, so no bit changes."""
    top_ids, top_logprobs = array("i", token.top_ids), array("f", token.top_logprobs)
    return token._replace(top_ids=cast(list[int], top_ids), top_logprobs=cast(list[float], top_logprobs))


def _advance_search(roster: Roster, search: BeamSearch, beams: list[Sequence]) -> None:
    """A beam's best branch goes on in its blocks. The others start afresh, from a prefix hit."""
    branches = search.advance(beams)
    heirs = {branch.parent: branch for branch in reversed(branches)}
    forks = []
    for branch in branches:
        if branch is not heirs[branch.parent]:
            roster.cache.mark_tail(branch.parent)
            forks.append(branch.parent.fork())
            branch.extend(forks[-1])
            forks[-1].share_prompt()
            roster.waiting.push(forks[-1])
    for beam in beams:
        if beam in heirs:
            heirs[beam].extend(beam)
        else:
            roster.finish(beam)
    beams[:] = sorted([*heirs, *forks])
