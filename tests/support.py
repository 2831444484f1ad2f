"""Prompts and small helpers that many tests use."""

import random
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = (sys.executable, "-m", "samebits")
TRANSFERS = {"cache_transceiver_config": {"backend": "DEFAULT"}}
# So that a handoff which nobody releases shows as a leak or a stall, and does not just expire.
NO_EXPIRY = {"cache_transceiver_config": {"backend": "DEFAULT", "kv_transfer_timeout_ms": 3_600_000}}
P5 = [504, 3575, 282, 4649, 314]  # "The capital of France is"
MESSAGES = [{"role": "user", "content": "Name five fruits."}]
EOS = 2
TINY_POOL = {"max_tokens": 512}
PROSE = (
    "The lighthouse had been dark for eleven years when the town council finally voted to repair it. "
    "Nobody could agree on who should pay. The fishermen said that they steered by satellite now, the "
    "hotel owners said that their guests came for the beach, and the only person who spoke in its favour "
    "was a retired teacher who had grown up in the cottage at its foot. She brought a box of her father's "
    "logbooks to the meeting and read from them for twenty minutes: the weather, the ships that passed, "
    "the price of oil, the night in 1953 when the sea came over the wall.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('empty list')\n"
    "    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain because the air presses on it less. At sea level "
    "it boils at 100 degrees Celsius; at 3,000 metres, at about 90. Food therefore takes longer to cook, "
    "which is why climbers often carry a pressure cooker despite its weight."
)


def ids(count, seed=0):
    return random.Random(seed).choices(range(100, 49_000), k=count)


def chain(length):
    """A schema of references, each to the next."""
    links = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


def run(llm, prompt, **params):
    """The first output of one request."""
    return llm.generate(prompt, params, use_tqdm=False).outputs[0]


def totals(llm):
    return llm.get_stats()[-1]["totals"]


def chosen(logprobs):
    """The logprob of each entry's own token."""
    return [next(iter(entry.values())).logprob for entry in logprobs if entry]


def samebits(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def one_line(process, status):
    assert (process.returncode, process.stdout) == (status, ""), process.stderr
    (line,) = process.stderr.splitlines()
    return line


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)
