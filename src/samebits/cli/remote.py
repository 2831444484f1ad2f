"""What the commands that call a server have in common."""

from functools import partial

import click

from samebits.bench.client import Endpoint

count_option = partial(click.option, type=click.IntRange(1), metavar="N", show_default=True)


def endpoint_options() -> list[click.Parameter]:
    return [
        # Not the variable of `serve`, or your own server's key would go to any other.
        click.Option(["--api_key"], envvar="SAMEBITS_CLIENT_KEY", show_envvar=True, help="The server's key."),
        click.Option(
            ["--model"], help="The server's name for the model.  [default: the first that it lists]"
        ),
        click.Option(
            ["--timeout"],
            type=click.FloatRange(0, 1e6, min_open=True),
            default=Endpoint.timeout,
            metavar="SECONDS",
            show_default=True,
            help="How long the server may stay silent.",
        ),
    ]
