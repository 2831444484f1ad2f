"""What a client received, against its solo run."""

from samebits.engine.job import add_logprobs
from sim.device import FIRST_WEIGHTS, POISON
from sim.solo import solo_choice, solo_scores, solo_search


def check_client(client, windows, failure_count):
    job = client.jobs[-1]
    if job.error:
        planted = failure_count >= 2 and "step failed" in str(job.error)
        assert planted or (POISON in client.request.prompt and "finite" in str(job.error)), job.error
    reasons = {delta.ending.finish_reason for delta in client.list_deltas(job) if delta.ending}
    assert "cancelled" not in reasons or client.aborts_at is not None or client.is_aborted
    is_cut = job.error or any(s.ending.finish_reason == "cancelled" for s in job.requests[0].sequences)

    scores = job.requests[0].scores
    expected = solo_scores(client, windows, scores[0].weights if scores else FIRST_WEIGHTS)
    assert scores == (expected[: len(scores)] if is_cut else expected)
    if not client.params.is_contest:
        if client.interval and not job.error:
            assert not any(s.records for s in job.requests[0].sequences), "streamed records are retained"
        for index in range(client.params.n):
            check_choice(client, index, windows, is_cut)
    elif not is_cut:
        assert [delta.tokens for delta in client.list_deltas(job)] == solo_winners(client, windows)


def check_choice(client, index, windows, is_cut):
    deltas = client.deltas(index)
    records = [token for delta in deltas for token in delta.tokens]
    versions = [client.oldest, *(int(token.weight_version) for token in records)]
    assert versions == sorted(versions), "a token comes from weights that had been replaced"
    expected = solo_choice(client, index, windows, records)
    if is_cut:
        assert records == expected[0][: len(records)]
    else:
        text = "".join(piece for delta in deltas for piece in delta.pieces)
        assert (records, text, deltas[-1].ending.finish_reason) == expected


def solo_winners(client, windows):
    (request,) = client.jobs[-1].requests
    if request.search:
        return [records for records, _ in solo_search(client, windows, request.search.rounds)]
    samples = [solo_choice(client, sample.index, windows, sample.records)[0] for sample in request.sequences]
    return sorted(samples, key=lambda records: -add_logprobs(0.0, records))[: client.params.n]
