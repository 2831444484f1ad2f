"""Squeezing bf16 weights loses no bit, whatever they are."""

import numpy as np
import pytest

from samebits.backends.cpu.layout import PANEL
from samebits.backends.cpu.library import load_library
from samebits.backends.cpu.panels import Form, Panels
from samebits.backends.tensors import convert

rng, SHAPE = np.random.default_rng(0), (2 * PANEL, 701)
NORMAL = convert(rng.standard_normal(SHAPE, np.float32), "bfloat16")
SIGNS = rng.integers(2, size=SHAPE, dtype=np.uint16) << 15
# With the least and the greatest share of their words that are squeezed.
WEIGHTS = {
    "normal": (NORMAL, 0.97, 0.999),
    "pruned": (NORMAL * (rng.random(SHAPE) < 0.5), 0, 0),
    "any bits": (rng.integers(2**16, size=SHAPE, dtype=np.uint16), 0, 0),
    "the widest range, up to NaN": (rng.choice(np.uint16([0x7800, 0x7FFF]), SHAPE) | SIGNS, 0.99, 1),
    "one too wide": (rng.choice(np.uint16([0x0001, 0x0801]), SHAPE) | SIGNS, 0, 0),
}


def empty():
    form = Form.of(SHAPE[1], "bfloat16", False)
    return Panels(
        form, np.zeros((2, form.num_words, PANEL), np.uint32), np.zeros(0), load_library("bfloat16")
    )


@pytest.mark.parametrize("kind", WEIGHTS)
def test_expanding_gives_back_what_was_squeezed(kind):
    (rows, least, most), panels, copy = WEIGHTS[kind], empty(), empty()
    panels.put(np.arange(len(rows)), 0, rows)
    whole = panels.words.copy()
    panels.squeeze()
    bases = panels.words.reshape(2, -1).view(np.uint16)[:, : panels.form.depth]
    assert least <= (bases != 0).mean() <= most
    copy.copy_from(panels)
    assert (copy.words == whole).all()
