"""A picture of a run. It needs the extra `plot`."""

from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from samebits.bench.driver import Reply, Run
from samebits.bench.summary import latencies
from samebits.errors import StartupError


def check_path(path: Path) -> None:
    """Before the run, whose time a wrong name would waste."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartupError(f"--plot {path}: the name must end in a picture's type, such as .png or .svg")
    if not path.parent.is_dir():
        raise StartupError(f"--plot {path}: there is no folder {path.parent}")


def save_plot(run: Run, title: str, path: Path) -> None:
    figure, times = Figure(figsize=(13, 4), layout="constrained"), latencies(run)
    figure.suptitle(title, parse_math=False)
    timeline, first, between = figure.subplots(1, 3)
    _draw_timeline(timeline, run.replies)
    _draw_distribution(first, times["first_token"], "Time to the first token")
    _draw_distribution(between, times["between_tokens"], "Time between tokens")
    try:
        figure.savefig(path)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot write the plot: {error}") from None


def _draw_timeline(axes: Any, replies: list[Reply]) -> None:
    spans: dict[str, list[tuple[int, float, float]]] = {"waiting": [], "generating": [], "failed": []}
    for row, reply in enumerate(replies, 1):
        first = reply.token_times[0] if reply.token_times else reply.finished_at
        spans["failed" if reply.error else "waiting"].append((row, reply.sent_at, first))
        spans["generating"].append((row, first, reply.finished_at))
    for (label, bars), color in zip(spans.items(), ("tab:orange", "tab:blue", "tab:red"), strict=True):
        if bars:
            axes.hlines(*zip(*bars, strict=True), color, label=label, linewidth=min(6, 160 / len(replies)))
    axes.set(title="Requests", xlabel="seconds", ylabel="request", ylim=(len(replies) + 1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper right")


def _draw_distribution(axes: Any, seconds: list[float], title: str) -> None:
    if seconds:
        axes.ecdf([1000 * time for time in seconds])
    axes.set(title=title, xlabel="milliseconds", ylabel="share at or below", xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
