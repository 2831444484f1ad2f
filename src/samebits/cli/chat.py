"""`samebits chat`"""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import Any

import click

from samebits.cli.dialogue import Dialogue, TooLongError
from samebits.cli.process import prepare_process
from samebits.cli.settings import llm_arguments, setting_options
from samebits.cli.terminal import printable
from samebits.llm import LLM
from samebits.sampling_params import SamplingParams

TEMPERATURE = 0.7  # A greedy answer tends to loop.
_HELP = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D ends."
_SAMPLING = {
    "max_tokens": "The longest answer.  [default: until the context is full]",
    "temperature": f"0 is greedy.  [default: the engine's sampling default, or {TEMPERATURE}]",
    "top_p": "Draw from the likeliest tokens that hold this share.",
    "top_k": "Draw from this many of the likeliest tokens.",
    "min_p": "Draw from tokens at least this likely, relative to the best.",
    "repetition_penalty": "Above 1, it discourages tokens that have appeared.",
    "seed": "The same seed and messages give the same answers.",
}


@click.command()
@click.argument("model", required=False)
@click.option("--system", help="The system message.")
def chat(model: str | None, system: str | None, **flags: Any) -> None:
    """Chat with MODEL in the terminal. Piped input is one message a line."""
    if model and "://" in model:
        raise click.UsageError("chat runs a model itself. To talk to a server, open its URL in a browser")
    prepare_process("warning")
    params = SamplingParams(**{name: flags.pop(name) for name in _SAMPLING})
    _tolerate_encodings()
    with LLM(**llm_arguments(model, **flags)) as llm:
        if params.temperature is None:
            params.temperature = llm.sampling_defaults.get("temperature", TEMPERATURE)
        dialogue = Dialogue(llm, params, system)
        if sys.stdin.isatty():
            _converse(dialogue)
        else:  # Nobody is there to put things right, so an error or Ctrl-C ends it.
            for line in sys.stdin:
                _take_turn(dialogue, line)


chat.params += [click.Option([f"--{name}"], metavar="VALUE", help=text) for name, text in _SAMPLING.items()]
chat.params += setting_options()


def _tolerate_encodings() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def _converse(dialogue: Dialogue) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing keys and a history.
    _note(_HELP)
    while True:
        try:
            _take_turn(dialogue, _read_line())
        except TooLongError as error:
            _note(str(error))
        except KeyboardInterrupt:
            click.echo(err=True)
        except EOFError:
            click.echo(err=True)
            return


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    click.echo("> ", nl=False, err=True)  # A file that takes the answers gets nothing else.
    return input()


def _take_turn(dialogue: Dialogue, line: str) -> None:
    message = line.removeprefix("\ufeff").strip()
    if message == "/clear":
        dialogue.turns.clear()
        _note("The conversation starts afresh.")
    elif message == "/help":
        _note(_HELP)
    elif message in ("/exit", "/quit"):
        sys.exit()
    elif message:
        with dialogue.ask(message, _note) as pieces:
            _show(pieces)


def _show(pieces: Iterator[str]) -> None:
    for piece in pieces:
        click.echo(printable(piece.replace("\r", "")), nl=False)  # Of a Windows line end, \n remains.
    click.echo()


def _note(text: str) -> None:
    click.secho(f"[{printable(text)}]", dim=True, err=True)
