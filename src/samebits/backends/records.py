"""The records in which every back end's kernels read a plan and write its outcomes."""

import struct

import numpy as np


def record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


def packer(of: np.dtype) -> struct.Struct:
    codes = "".join("q" if of[name].kind == "i" else "f" for name in of.names or ())
    return struct.Struct(f"{codes}0q")


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


LOGITS_UNIT = 64  # A row of logits is padded to a multiple of this.

# A few consecutive tokens of one sequence. `tokens` and `tables` index the step's `ints`; at `tables`
# stands, for each group of layers, the index of its block table.
ITEM = record("row count position tokens tables")

# What to do with one row of logits. The `_at` fields index the step's `ints`, and `kept_row` the rows
# of logits that are copied out. Where they do not apply, `history_at`, `allowed_at` and `kept_row` are -1.
# So is `fed_token_at`, unless the previous step sampled the last token, which `prefix_hash` then lacks.
READ = record(
    "target position seed sample prefix_hash fed_token_at greedy mode num_top top_k history_at repeat_from "
    "count_from bias_at num_bias banned_at num_banned allowed_at num_candidates kept_row",
    "temperature top_p min_p repetition presence frequency",
)

# The outcome of a read. Its alternatives are in the step's `top_tokens` and `top_logprobs`.
# After the room for those come its candidates, as (id, score), and then again as (rank, logprob).
PICK = record("token rank num_top num_candidates", "logprob")
