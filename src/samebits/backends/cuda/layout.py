"""The records and sizes that Python and the kernels agree on. Strides count elements."""

import numpy as np

from samebits.backends.records import record

SPAN = 512  # Keys under one softmax. Spans start at multiples of this, whatever the chunking.
PART_ROWS = 4096  # Tokens times spans whose attention can be computed apart in one step.
LOGIT_ROWS = 512  # Rows of logits that exist at once.

# An EncodedPlan, and where its outcomes go. All but the counts are addresses on the device, so a graph
# that knows only where this record is can run any step.
STEP = record(
    "num_rows num_reads num_decode_tasks num_tasks num_copies top_width rows tasks reads ints "
    "picks top_tokens top_logprobs kept_logits previous_picks edited"
)


def _words(names: str) -> np.dtype:
    return np.dtype([(name, "i4") for name in names.split()])


# `token` and `tables` index the step's `ints`. If the row's spans are computed apart, their results are
# `part_stride` rows of parts from each other, starting at `part`; if not, `part` is negative.
ROW = _words("position token tables part part_stride")

# An item's attention to its spans: to all of them, or to one, whose results then go to `part`.
TASK = _words("row count position tables first_span end_span part")
