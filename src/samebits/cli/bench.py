"""`samebits bench`"""

import contextlib
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from samebits.bench.client import Body, Endpoint, is_url
from samebits.bench.driver import Load, Reply, Run, play_http
from samebits.bench.summary import PERCENTILES, summarize
from samebits.bench.traffic import NUM_SYNTHETIC, Traffic
from samebits.cli.process import prepare_process
from samebits.cli.remote import count_option, endpoint_options
from samebits.cli.settings import llm_arguments, setting_options
from samebits.cli.terminal import table
from samebits.errors import RequestError, StartupError, install_hint
from samebits.progress import Bar

type Play = Callable[[Load], Run]

_stdev = partial(click.option, type=click.IntRange(0), metavar="N", default=0)


def _as_mapping(text: str) -> Body:
    if not isinstance(values := json.loads(text), dict):
        raise ValueError('must be an object, such as {"temperature": 1}')
    return values


def _as_rate(text: str) -> float:
    if not 0 < (rate := float(text)) <= 1e9:  # click's own range would let NaN through.
        raise ValueError("must be above 0, and at most 1e9")
    return rate


@click.command()
@click.argument("target", metavar="MODEL|URL", required=False)
@click.option("--dataset", type=Path, metavar="FILE", help="JSONL requests, in place of random tokens.")
@count_option("--num_requests", help=f"[default: {NUM_SYNTHETIC}, or all the data set]")
@count_option("--input_mean", default=128, help="Tokens in a random prompt.")
@_stdev("--input_stdev", help="Their standard deviation.")
@count_option("--output_mean", default=128, help="Tokens in an answer, unless its row says.")
@_stdev("--output_stdev", help="Their standard deviation.")
@count_option("--concurrency", help="The most requests open at once.  [default: no limit]")
@click.option(
    "--request_rate",
    type=_as_rate,
    metavar="RATE",
    help="Requests a second, at random times.  [default: all at once]",
)
@click.option(
    "--ignore_eos/--no_ignore_eos", default=True, help="Answers run to their full length, or may end."
)
@click.option(
    "--extra_body", type=_as_mapping, default="{}", metavar="JSON", help="Fields for every request."
)
@click.option(
    "--seed", type=int, default=lambda: random.randrange(10**9), help="Of the load.  [default: a new one]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--plot", type=Path, metavar="FILE", help="Draw the run, as .png or .svg. Needs the plot extra."
)
def bench(target: str | None, as_json: bool, plot: Path | None, **flags: Any) -> None:
    """Measure throughput and latency, of MODEL in this process or of the server at URL."""
    traffic = Traffic(**{field.name: flags.pop(field.name) for field in fields(Traffic)})
    if traffic.dataset:
        _refuse(["input_mean", "input_stdev"], "is for random prompts, and not for --dataset")
    bodies, delays = traffic.draw()
    save_plot = _plotter(plot) if plot else None
    with _player(target, flags) as (name, play):
        play(Load([traffic.warm_up(bodies[0])]))  # A refusal ends the run here.
        run = _play_with_progress(play, Load(bodies, delays, traffic.concurrency))
    figures = summarize(run)
    setup = {"target": name, "load": vars(traffic)}
    click.echo(json.dumps(setup | figures, indent=2, default=str) if as_json else _describe(figures))
    if save_plot:
        save_plot(run, name)
    if len(run.replies) < len(bodies):
        click.echo(f"samebits: interrupted after {len(run.replies)} of {len(bodies)} requests", err=True)
        raise click.Abort
    if traffic.ignore_eos and (count := _count_short(bodies, run)):
        click.echo(f"samebits: {count} answers ended early; the context may be too short for them", err=True)
    if failed := figures["failed_requests"]:
        number, error = next((at, reply.error) for at, reply in enumerate(run.replies, 1) if reply.error)
        raise RequestError(f"{failed} of {len(bodies)} requests failed, first number {number}: {error}")


bench.params += endpoint_options() + setting_options()


@contextlib.contextmanager
def _player(target: str | None, flags: dict[str, Any]) -> Iterator[tuple[str, Play]]:
    remote = {str(option.name): flags.pop(str(option.name)) for option in endpoint_options()}
    # A bare address goes this way too, and is told what it lacks.
    if target and (is_url(target) or re.fullmatch(r"[\w.-]+:\d+(/.*)?", target)):
        _refuse(list(flags), "sets up an engine in this process; give it to the server")
        yield target, partial(play_http, Endpoint(target, **remote))
        return
    _refuse(list(remote), "is for a URL, which starts with http://; a model is the first argument")
    from samebits.bench.offline import play_python  # A client that shares the server's cores does without.
    from samebits.llm import LLM

    prepare_process("warning")
    with LLM(**llm_arguments(target, **flags)) as llm:
        yield llm.args.model, partial(play_python, llm)


def _play_with_progress(play: Play, load: Load) -> Run:
    """After Ctrl-C, the run up to the last request that had ended."""
    ended: list[Reply] = []
    with Bar(total=len(load.bodies), unit="request", leave=False, disable=None) as bar:

        def advance(reply: Reply) -> None:
            ended.append(reply)
            bar.update()

        try:
            return play(replace(load, on_reply=advance))
        except KeyboardInterrupt:
            if not ended:
                raise
            return Run(ended[-1].finished_at, ended)


def _count_short(bodies: list[Body], run: Run) -> int:
    asked = (body.get("max_completion_tokens") or body.get("max_tokens") for body in bodies)
    pairs = zip(run.replies, asked, strict=True)
    return sum(
        not reply.error and isinstance(most, int) and reply.completion_tokens < most for reply, most in pairs
    )


def _refuse(names: list[str], reason: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}")


def _plotter(path: Path) -> Callable[[Run, str], None]:
    try:
        from samebits.bench.plot import check_path, save_plot
    except ImportError:
        raise StartupError(f"--plot needs matplotlib: {install_hint('plot')}") from None
    check_path(path)
    return partial(save_plot, path=path)


def _describe(figures: dict[str, Any]) -> str:
    def label(name: str) -> str:
        return name.replace("_", " ").capitalize()

    totals = [[f"In {figures['seconds']:.2f} s", "total", "a second"]]
    totals += [
        [label(name), f"{figures[name]:,}", f"{rate:,.1f}"] for name, rate in figures["per_second"].items()
    ]
    totals += [[label(n), f"{figures[n]:,}", ""] for n in ("cached_tokens", "failed_requests") if figures[n]]
    columns = ["mean", *(f"p{rank}" for rank in PERCENTILES), "max"]
    times = [["Milliseconds", *columns]]
    for name, spread in figures["milliseconds"].items():
        times.append([label(name), *(f"{spread[column]:,.1f}" if spread else "-" for column in columns)])
    return f"{table(totals, '<>>')}\n\n{table(times, '<' + '>' * len(columns))}"
