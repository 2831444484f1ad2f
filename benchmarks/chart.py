"""Draws the README's chart from the first table of docs/performance.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"samebits": "#0f766e", "OpenVINO": "#64748b", "vLLM": "#94a3b8", "llama.cpp": "#cbd5e1"}


def read_rates():
    """For each workload, each engine's tokens a second."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = itertools.takewhile(
        bool, itertools.dropwhile(lambda line: not line.startswith("| Workload"), lines)
    )
    header, _, *rows = (
        [cell.strip().replace(",", "") for cell in line.strip("|").split("|")] for line in table
    )
    named = (dict(zip(header, row, strict=True)) for row in rows)
    return {
        row["Workload"]: {engine: float(row[engine].replace("cannot", "0")) for engine in COLOURS}
        for row in named
        if row["Limit"]
    }


def main():
    rates, (figure, axes) = read_rates(), plt.subplots(figsize=(9, 3), layout="constrained")
    bests = [max(rate for engine, rate in row.items() if engine != "samebits") for row in rates.values()]
    for place, (engine, colour) in enumerate(COLOURS.items()):
        ratios = [row[engine] / best for row, best in zip(rates.values(), bests, strict=True)]
        bars = axes.bar(
            [index + 0.2 * place for index in range(len(rates))], ratios, 0.2, color=colour, label=engine
        )
        if engine == "samebits":
            axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks([index + 0.3 for index in range(len(rates))], list(rates))
    axes.set_ylabel("Tokens/s, times the best peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=2)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
