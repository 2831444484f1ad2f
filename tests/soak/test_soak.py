"""The soak's judges reject what is wrong."""

import copy
import random

import pytest
from live_servers import ADMIN, serving

from soak import load
from soak.ledger import MIB, REQUIRED, Ledger
from soak.reference import Answer, Reference


@pytest.fixture(scope="module")
def servers(small_model, trained):
    with serving(small_model, num_threads=1) as old, serving(trained, *ADMIN, num_threads=1) as new:
        new.control("/update_weights", weight_dir=trained, weight_version="1")
        yield old, new


def answer_of(server, kind, **changes):
    body = kind(random.Random(0)) | {"seed": 1, "stream": False, "return_token_ids": True} | changes
    return Answer(kind.__name__, body, load.ask(server, body), range(2))


@pytest.mark.parametrize("kind", load.KINDS)
def test_an_answer_from_stale_weights_is_rejected(servers, kind):
    answer = answer_of(servers[0], kind)
    assert Reference(servers).fault(answer) is None
    assert Reference(servers).fault(answer._replace(allowed=range(1, 2)))
    assert Reference([servers[1]]).fault(answer)


def test_each_run_of_an_answer_that_spans_an_update_is_checked(servers):
    fixed = {"prompt": [5, 6, 7], "n": 1, "logprobs": 1, "ignore_eos": True, "stop": []}
    [choice] = answer_of(servers[0], load.completion, **fixed, max_tokens=4).choices
    rest = answer_of(
        servers[1], load.completion, **fixed, max_tokens=8, resume_token_ids=[choice["token_ids"]]
    )
    del rest.body["resume_token_ids"]
    answer = rest._replace(choices=load.join_chunks([{"choices": [choice]}, {"choices": rest.choices}]))
    answer.choices[0]["finish_reason"] = "length"
    assert (answer.versions, Reference(servers).fault(answer)) == ([0, 1], None)
    for position, version in ((0, 0), (3, 0), (4, 1), (7, 1)):
        wrong = copy.deepcopy(answer)
        wrong.choices[0]["logprobs"]["token_logprobs"][position] -= 1e-6
        assert Reference(servers).fault(wrong) == f"choice 0 differs in its run of version {version}"
    searched = answer._replace(kind="beams")
    assert Reference(servers).fault(searched) is None
    assert Reference(servers[::-1]).fault(searched) == "beam 0 differs in its run of version 0"


@pytest.mark.parametrize(
    ("events", "growth", "failures"),
    [
        (REQUIRED, 0, []),
        (REQUIRED[1:], 0, [f"there were no {REQUIRED[0]}"]),
        (REQUIRED, MIB, ["the memory of the router process grew by 20.0 MiB"]),
    ],
)
def test_the_verdict_needs_every_event_and_flat_memory(events, growth, failures):
    ledger = Ledger(print)
    for event in events:
        ledger.count(event)
    for number in range(30):
        ledger.note_memory({"router": 100 * MIB + number * growth})
    ledger.close(minutes=30)
    assert ledger.failures == failures
