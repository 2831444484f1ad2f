"""The entry point. Whatever the user can put right is reported in one line."""

import contextlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from samebits.cli.terminal import printable
from samebits.errors import SamebitsError
from samebits.version import VERSION

_MODULES = {
    "serve": "serve",
    "chat": "chat",
    "bench": "bench",
    "verify": "verify",
    "tune": "tune",
    "disaggregated": "disaggregated",
    "worker": "serve",
}


class _LazyGroup(click.Group):
    """No command waits for the imports of another."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULES.get(cmd_name)
        with _exit_at_ctrl_c():
            return pkgutil.resolve_name(f"samebits.cli.{module}:{cmd_name}") if module else None


@contextlib.contextmanager
def _exit_at_ctrl_c() -> Iterator[None]:
    """Imports leave nothing to clean up, and some would turn a KeyboardInterrupt into another error."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@click.group(
    cls=_LazyGroup,
    commands=list(map(click.Command, _MODULES)),  # Only the names, for click to list and to suggest.
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("-", "_"),
    },
)
@click.version_option(VERSION, prog_name="samebits")
def cli() -> None:
    """Serve language models that give the same tokens and logprob bits under any load."""


def main() -> None:
    try:
        cli(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        sys.exit(error.format_message())
    except click.NoSuchOption as error:
        _fail(f"there is no flag {error.option_name}{_hint(error)}", error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except SamebitsError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _hint(error: click.NoSuchOption) -> str:
    """click's own would offer far-fetched flags, and the hidden ones that are only there to be refused."""
    from samebits.schema import suggest  # Slow to import, and `--version` does without.

    name, params = error.option_name.lstrip("-"), error.ctx.command.params if error.ctx else []
    if any(isinstance(param, click.Argument) and param.name == name for param in params):
        return f"; {name.upper()} is an argument, with no flag before it"
    shown = (param for param in params if isinstance(param, click.Option) and not param.hidden)
    flags = (flag for option in shown for flag in option.opts + option.secondary_opts)
    return suggest(name, (flag[2:] for flag in flags if flag.startswith("--")), "--")


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"samebits: {printable(message)}", err=True)
    sys.exit(status)
