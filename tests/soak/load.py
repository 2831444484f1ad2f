"""The requests of the soak, and a client that may hang up."""

import httpx
from live_servers import join_chunks, strict_json
from support import PROSE, ids

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "ripe": {"type": "boolean"}},
    "required": ["name", "ripe"],
    "additionalProperties": False,
}


class LostError(Exception):
    """The client stayed, and got no whole answer."""


def _prompt(rng):
    """Most start with one of a few shared prefixes, cut anywhere."""
    shared = ids(160, rng.randrange(4))[: rng.choice([0, 64, rng.randrange(160), 160])]
    return shared + ids(rng.randint(2, 60), rng.getrandbits(32))


def _sampling(rng):
    extras = [{}, {"top_p": 0.9}, {"top_k": 40}, {"frequency_penalty": 0.5}, {"stop": ["ing ", "qu"]}]
    return rng.choice(extras) | {
        "max_tokens": rng.choice([1, 16, 64, 160]),
        "temperature": rng.choice([0, 0.7, 1]),
        "n": rng.choice([1, 1, 1, 3]),
    }


def completion(rng):
    prompts = [_prompt(rng) for _ in range(rng.choice([1, 1, 1, 2]))]
    return _sampling(rng) | {"prompt": prompts, "logprobs": rng.choice([None, 0, 3])}


def chat(rng):
    messages = [
        {"role": "system", "content": PROSE[: rng.choice([100, 500])]},
        {"role": "user", "content": f"What is {rng.getrandbits(30)} in words?"},
    ]
    return _sampling(rng) | {"messages": messages, "logprobs": True, "top_logprobs": rng.choice([0, 2])}


def schema(rng):
    form = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
    return {"prompt": _prompt(rng), "response_format": form, "max_tokens": 48, "logprobs": 1}


def beams(rng):
    # With no early end, the versions of the tokens returned cover the whole search.
    search = {"use_beam_search": True, "best_of": 3, "n": 2, "ignore_eos": True}
    return search | {"prompt": _prompt(rng), "max_tokens": rng.choice([4, 32]), "logprobs": 1}


def scoring(rng):
    return {"prompt": _prompt(rng), "max_tokens": 0, "echo": True, "logprobs": rng.choice([1, 2])}


KINDS = {completion: 5, chat: 3, schema: 1, beams: 1, scoring: 1}


def draw_request(rng):
    """The name of a kind, and a body of that kind."""
    [kind] = rng.choices(list(KINDS), list(KINDS.values()))
    common = {"seed": rng.getrandbits(32), "stream": rng.random() < 0.6, "return_token_ids": True}
    return kind.__name__, kind(rng) | common


def ask(server, body, patience=None):
    """The choices, or None if the client has hung up.

    It does so after `patience` events of a stream, or as many hundredths of a second without one.
    """
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    is_hasty = patience is not None and not body["stream"]
    timeout = httpx.Timeout(120, read=patience / 100 if is_hasty else 120)
    try:
        with server.http.stream("POST", path, json=body, timeout=timeout) as response:
            if response.status_code != 200:
                raise LostError(f"status {response.status_code}: {response.read().decode()}")
            if body["stream"]:
                return _read_stream(response, patience)
            return strict_json(response.read())["choices"]
    except httpx.TransportError as error:
        if is_hasty and isinstance(error, httpx.ReadTimeout):
            return None
        raise LostError(repr(error)) from error


def _read_stream(response, patience):
    chunks, rest = [], b""
    for data in response.iter_bytes():
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                return join_chunks(chunks)
            if len(chunks) == patience:
                return None
            if not event.startswith(b":"):
                chunks.append(strict_json(event.removeprefix(b"data: ")))
    raise LostError(f"the stream ended with {chunks[-1:]}")
