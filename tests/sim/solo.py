"""What a request gives when it runs alone, with no blocks at all."""

from dataclasses import replace

from samebits.core.plan import Read
from samebits.core.sequence import Sequence
from samebits.core.token_hash import hash_tokens
from sim.device import FIRST_WEIGHTS, forward, pick


def next_read(request, watcher, position, sample=0):
    banned = watcher.banned(len(watcher.pieces))
    return Read(request.sampling, position, sample, banned=banned, allowed=watcher.allowed([])[0])


class Solo:
    """The model over plain lists."""

    def __init__(self, windows, weights, tokens=()):
        self.windows, self.weights, self.tokens, self.kv = windows, weights, [], [[] for _ in windows]
        for token in tokens:
            self.push(token)

    def pick(self, read):
        return pick(
            self.weights, self.state, read._replace(prefix_hash=hash_tokens(self.tokens)), self.tokens
        )

    def push(self, token):
        position = len(self.tokens)
        self.tokens.append(token)
        self.state = forward(
            self.weights,
            token,
            position,
            self.windows,
            lambda g, value: self.kv[g].append(value),
            lambda g, at: self.kv[g][at],
        )


def solo_scores(client, windows, weights):
    model, request, scores = Solo(windows, weights), client.request, []
    for position in range(1, 1 + request.num_scores):
        model.push(request.prompt[position - 1])
        scores.append(model.pick(Read(request.scoring, position, target=request.prompt[position])))
    return scores


def solo_choice(client, index, windows, received):
    """The records, the text and the finish reason of one choice, under the weights that `received` name."""
    text, request, records = client.watcher(), client.request, []
    model = Solo(windows, FIRST_WEIGHTS, request.prompt)
    resumed, ending = client.resumed[index][:], None
    while not ending and len(model.tokens) < request.max_length:
        if not resumed:
            if len(records) < len(received) and received[len(records)].weights != model.weights:
                model = Solo(windows, received[len(records)].weights, model.tokens)
            records.append(model.pick(next_read(request, text, len(model.tokens), index)))
        token = resumed.pop(0) if resumed else records[-1].id
        model.push(token)
        ending = text.push(token)
    return records, "".join(text.pieces[len(text.pieces) - len(records) :]), "stop" if ending else "length"


def solo_search(client, windows, rounds):
    """The same rules of selection, over beams that are each computed from nothing at every step."""
    request = replace(client.request, sequences=[], scoring=None, num_forks=0)
    search, beams = replace(request.search, finished=[], rounds=[]), [Sequence(request, client.watcher())]
    beams[0].copy_prompt()
    for weights in rounds:
        for beam in beams:
            read = next_read(request, beam.watcher, len(beam.tokens))
            beam.outcome = Solo(windows, weights, beam.tokens).pick(read)
        branches = search.advance(beams)
        beams = [branch.parent.fork() for branch in branches]
        for branch, beam in zip(branches, beams, strict=True):
            branch.extend(beam)
    assert not beams
    return [(beam.records, beam.ending) for beam in search.finished[: client.params.n]]


class Oracle:
    """A proposer that knows the answer, and errs on purpose."""

    cost = 0.0

    def __init__(self, rng, windows, runner):
        self.rng, self.windows, self.runner = rng, windows, runner

    def strength(self, sequence, least):
        return self.rng.randrange(9)

    def propose(self, wanted):
        return [
            self.guess(sequence, self.rng.choice([count, count, count // 2])) for sequence, count in wanted
        ]

    def guess(self, sequence, count):
        model = Solo(self.windows, self.runner.weights, sequence.tokens)
        for _ in range(count):
            token = model.pick(Read(sequence.request.sampling, len(model.tokens), sequence.index))
            model.push(token.id if self.rng.random() < 0.8 else 0)
        return model.tokens[len(sequence.tokens) :]
