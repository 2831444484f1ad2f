"""The logprobs of blocks' tokens, so that prompts which share a context score it once."""

from collections import OrderedDict

from samebits.core.plan import Report, Sampling, Token
from samebits.core.prefixes import KeyChain
from samebits.core.sequence import Sequence

MAX_TOKENS = 131_072


class ScoreCache:
    """It keeps each token's best alternative, and so serves requests for no more than that."""

    def __init__(self, keys: KeyChain, block_size: int) -> None:
        self._keys, self._size = keys, block_size
        self._blocks: OrderedDict[tuple[bytes, float], list[Token]] = OrderedDict()

    def clear(self) -> None:
        self._blocks.clear()

    def keep(self, sequence: Sequence, first_position: int) -> None:
        """Keep the blocks that the scores from this position on have completed."""
        request, size = sequence.request, self._size
        for length, key in self._keys.boundaries(sequence, first_position, len(request.scores) + 1):
            if request.scoring and length % size == 0:
                scores = request.scores[max(0, length - size - 1) : length - 1]
                self._blocks[_name(key, request.scoring)] = list(map(_trim, scores))
                if len(self._blocks) * size > MAX_TOKENS:
                    self._blocks.popitem(last=False)

    def recall(self, sequence: Sequence) -> None:
        """Give a request as many of its next scores as are kept."""
        request = sequence.request
        while request.scoring and (key := self.next_key(sequence)):
            if (name := _name(key, request.scoring)) not in self._blocks:
                return
            self._blocks.move_to_end(name)
            # A chunk may have scored the start of this block already.
            request.scores += self._blocks[name][(len(request.scores) + 1) % self._size - self._size :]
            request.num_scores_planned = len(request.scores)

    def next_key(self, sequence: Sequence) -> bytes | None:
        """Of the first whole block that the request has yet to score, if kept scores would do."""
        request = sequence.request
        if not request.scoring or request.scoring.num_top > 1 or 1 in request.kept_logits:
            return None
        end = ((len(request.scores) + 1) // self._size + 1) * self._size
        if len(request.scores) < request.num_scores_planned or end > len(request.prompt):
            return None
        return next((key for _, key in self._keys.boundaries(sequence, end - 1, end)), None)


def _name(key: bytes, how: Sampling) -> tuple[bytes, float]:
    return key, 1.0 if how.report == Report.RAW else how.temperature


def _trim(token: Token) -> Token:
    if len(token.top_ids) <= 1 and token.logits is None:
        return token
    return token._replace(top_ids=token.top_ids[:1], top_logprobs=token.top_logprobs[:1], logits=None)
