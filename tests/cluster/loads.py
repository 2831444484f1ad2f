"""A mixed load, and its answers in a form that one server and a cluster must agree on."""

from concurrent.futures import ThreadPoolExecutor

from live_servers import join_chunks
from support import MESSAGES, P5, ids

FIRST_TOKEN = [
    {"prompt": P5, "max_tokens": 1, "logprobs": 2},
    {"prompt": P5, "max_tokens": 20, "logit_bias": {"2": 100}},
    {"prompt": P5, "temperature": 0, "stop": " Paris", "logprobs": 0},
    {"prompt": P5, "repetition_penalty": 5, "n": 3},
    {"prompt": P5, "logprobs": 1, "response_format": {"type": "json", "schema": {"enum": [1, "fig", None]}}},
]


def mixed_load(seed, length):
    long = {"max_tokens": length, "ignore_eos": True}
    bodies = [
        *FIRST_TOKEN,
        long
        | {"prompt": [ids(70, seed), ids(33, seed + 1)], "n": 2, "logprobs": 2, "frequency_penalty": 0.5},
        long | {"prompt": f"{seed}, 2, 3,", "echo": True, "logprobs": 1, "stop": ["zzz", " 9, x"]},
        long | {"prompt": ids(40, seed), "resume_token_ids": [[5, 6]], "return_token_ids": True},
        long | {"messages": MESSAGES, "n": 2, "logprobs": True, "top_logprobs": 2, "cache_salt": str(seed)},
        {"prompt": [ids(50, seed + 2), P5], "use_beam_search": True, "best_of": 3, "n": 2, "logprobs": 1},
        {"prompt": ids(45, seed + 3), "best_of": 2, "max_tokens": 8},
    ]
    return [body | {"seed": seed, "stream": streamed} for body in bodies for streamed in (True, False)]


def answer(server, body):
    replies = (
        server.stream(**body, stream_options={"include_usage": True})
        if body["stream"]
        else [server.complete(**body)]
    )
    assert len({(reply["id"], reply["created"]) for reply in replies}) == 1
    usage = replies[-1]["usage"]
    del usage["prompt_tokens_details"]
    return join_chunks(replies), usage, {key for reply in replies for key in reply}


def answers(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: answer(server, body), bodies))
