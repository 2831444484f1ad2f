"""Prompts that no cache has seen."""

import itertools
import random

_PEOPLE = ("The baker", "A young pilot", "My neighbour", "The old judge", "Her brother", "A tired nurse")
_DEEDS = ("found", "painted", "lost", "sold", "repaired", "hid", "borrowed", "described")
_THINGS = (
    "a wooden boat",
    "the brass key",
    "an old map",
    "a blue bicycle",
    "the last letter",
    "a small clock",
)
_PLACES = ("by the river", "in the market", "under the bridge", "at the station", "behind the school")

# Sentences of about ten tokens: one prompt within a cache block, and others over many.
_SIZES = (2, 16, 45)
# Generous for any tokenizer that has words: a sentence has at most ten, and a full stop.
_SENTENCE_TOKENS, _FRAME_TOKENS = 14, 24


def new_prompt(rng: random.Random, num_sentences: int) -> str:
    """It starts with a random number, and ends in mid-sentence so that a model has something to say."""
    sentences = (" ".join(map(rng.choice, (_PEOPLE, _DEEDS, _THINGS, _PLACES))) for _ in range(num_sentences))
    return ". ".join([str(rng.randrange(10**9)), *sentences, "The story goes that, many years later,"])


def new_prompts(rng: random.Random, count: int, most_sentences: int) -> list[str]:
    sizes = itertools.islice(itertools.cycle(_SIZES), count)
    return [new_prompt(rng, min(size, most_sentences)) for size in sizes]


def most_tokens(num_sentences: int) -> int:
    return _FRAME_TOKENS + num_sentences * _SENTENCE_TOKENS


def sentences_within(num_tokens: int) -> int:
    """Negative if not even a prompt's number and ending fit."""
    return (num_tokens - _FRAME_TOKENS) // _SENTENCE_TOKENS
