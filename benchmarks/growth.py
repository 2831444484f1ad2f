"""How a request's cost grows with its size, and what a huge one does to a stream beside it."""

import contextlib
import json
import random
import statistics
import string
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import command, gaps, medians, print_table
from servers import serving
from workloads import TOKEN_IDS

rng = random.Random()

# So small that the arithmetic hides none of the cost of reading a request.
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 262_144,
}


def words(count):
    """Fresh each time, so that no cache knows them."""
    return ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(count)]


def completion(**fields):
    return "/v1/completions", {"prompt": rng.choices(TOKEN_IDS, k=8), "max_tokens": 4} | fields


def text(prompt):
    return "/tokenize", {"prompt": prompt}


def messages(count, path="/tokenize"):
    return path, {"messages": [{"role": "user", "content": word} for word in words(count)]}


def guided(schema):
    return completion(structured_outputs={"json": schema})


def record(count, is_required=True):
    properties = {word: {"type": "string"} for word in words(count)}
    return {"type": "object", "properties": properties, "required": list(properties) * is_required}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else record(1)


def tools(count):
    functions = [{"function": {"name": word, "parameters": record(3)}} for word in words(count)]
    path, body = messages(1, "/v1/chat/completions")
    return path, body | {
        "tools": functions,
        "tool_choice": "required",
        "prompt_token_ids": [1],
        "max_tokens": 4,
    }


# With a size at the high end of what is usual.
SIZES = {
    "Prompts": (256, lambda count: completion(prompt=words(count))),
    "`n`": (64, lambda count: completion(n=count)),
    "Stops": (16, lambda count: completion(stop=words(count), max_tokens=128)),
    "Biases": (1000, lambda count: completion(logit_bias=dict.fromkeys(rng.sample(TOKEN_IDS, count), 1))),
    "Tokens out": (200, lambda count: completion(max_tokens=count, logprobs=5, ignore_eos=True)),
    "Messages": (1000, messages),
    "Tools": (32, tools),
    "Required properties": (100, lambda count: guided(record(count))),
    "The same, with a trial at both sizes": (300, lambda count: guided(record(count))),
    "Optional properties": (50, lambda count: guided(record(count, is_required=False))),
    "Values of an enum": (500, lambda count: guided({"enum": words(count)})),
    "Nesting of a schema": (10, lambda depth: guided(nested(depth))),
    "Words": (5000, lambda count: text(" ".join(words(count)))),
    "Letters in one word": (35_000, lambda count: text("".join(words(count // 7)))),
    "Spaces in a row": (35_000, lambda count: text(" " * count + words(1)[0])),
    "Ids to detokenize": (30_000, lambda count: ("/detokenize", {"tokens": rng.choices(TOKEN_IDS, k=count)})),
}
HUGE = {
    "250,000 tokens to tokenize": lambda: text(" ".join(words(55_000))),
    "25,000 messages to template and tokenize": lambda: messages(25_000),
    "65,536 messages, refused as too long": lambda: messages(65_536, "/v1/chat/completions"),
    "16 MB of token ids, refused as too long": lambda: completion(prompt=rng.choices(TOKEN_IDS, k=2_300_000)),
    "A schema of 5,000 properties": lambda: guided(record(5000)),
}


def prepare(server, path, body):
    return urllib.request.Request(
        server.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )


def seconds_for(request):
    start = time.perf_counter()
    urllib.request.urlopen(request).read()
    return time.perf_counter() - start


def cost(server, make, size, repeats):
    """The least milliseconds, and the MiB above what the server held before."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # This resets the peak.
    before = server.peak_memory()
    seconds = min(seconds_for(prepare(server, *make(size))) for _ in range(repeats))
    return 1000 * seconds, (server.peak_memory() - before) / 2**20


def tenfold(model, repeats):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY))
        for name, (size, make) in SIZES.items():
            with serving(folder, {"tokenizer": model, "load_format": "dummy"}) as server:
                cost(server, make, size // 10, 1)  # For imports, and tables that are built once.
                (ms, mib), (more_ms, more_mib) = (cost(server, make, at, repeats) for at in (size, 10 * size))
            rows.append([name, f"{size:,}", f"{ms:.1f}", more_ms, f"{more_ms / ms:.1f}", mib, mib + more_mib])
    print_table(["What grows", "Size", "ms", "At ten times", "Ratio", "MiB", "At ten times"], rows)


def gaps_beside(server, request):
    """In seconds: the request, a stream's mean gap before it and during it, and the longest gap."""

    def send():
        time.sleep(0.5)
        start = time.perf_counter()
        with contextlib.suppress(urllib.error.HTTPError):
            seconds_for(request)
        return start, time.perf_counter()

    endless = completion(stream=True, detokenize=False, ignore_eos=True, max_tokens=4000)
    with urllib.request.urlopen(prepare(server, *endless)) as stream, ThreadPoolExecutor() as pool:
        sent, times = pool.submit(send), []
        for _ in filter(bytes.strip, stream):
            times.append(time.perf_counter())
            if sent.done():
                break
    start, end = sent.result()
    before, during = ([gap for at, gap in gaps(times) if (at > start) == later] for later in (False, True))
    return end - start, statistics.fmean(before), statistics.fmean(during), max(during)


def beside(model, repeats):
    rows = []
    with serving(model, {}) as server:
        seconds_for(prepare(server, *guided(record(1))))
        for name, make in HUGE.items():
            runs = [gaps_beside(server, prepare(server, *make())) for _ in range(repeats)]
            rows.append([name, *(1000 * seconds for seconds in medians(runs))])
    print_table(["A request beside one stream", "Its ms", "Mean gap before, ms", "During", "Longest"], rows)


if __name__ == "__main__":
    command([tenfold, beside], __doc__)()
