"""What the commands that serve HTTP have in common."""

import ipaddress
import os
import socket
from functools import partial

import click

from samebits.cli.process import UPSTREAM_LEVELS
from samebits.errors import StartupError

BACKLOG = 4096
STALL_MILLISECONDS = 120_000


def server_options() -> list[click.Parameter]:
    levels = click.Choice(["debug", "info", "warning", "error", *UPSTREAM_LEVELS], case_sensitive=False)
    grace = "Seconds that requests get to finish after SIGTERM or Ctrl-C."
    key_option = partial(click.Option, show_envvar=True, callback=_check_key)
    return [
        key_option(["--api_key"], envvar="SAMEBITS_API_KEY", help="Require this bearer key."),
        key_option(["--admin_key"], envvar="SAMEBITS_ADMIN_KEY", help="Turn the controls on, for this key."),
        click.Option(["--allow_keyless"], is_flag=True, help="Listen beyond loopback without an API key."),
        click.Option(
            ["--shutdown_grace"], type=click.FloatRange(0), default=25, show_default=True, help=grace
        ),
        click.Option(["-l", "--log_level"], type=levels, default="info", metavar="debug|info|warning|error"),
    ]


def _check_key(_: click.Context, option: click.Parameter, key: str | None) -> str | None:
    # click takes an empty variable for none, so a secret that failed to arrive would leave the server open.
    if key is None and str(option.envvar) in os.environ:
        raise StartupError(f"{option.envvar} is empty; give it a key, or unset it")
    if key and key != key.strip():
        name = f"{option.opts[0]} or {option.envvar}"
        raise StartupError(f"the key in {name} has a space or a line break at an end, which HTTP cannot send")
    return key


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Call it first, so that a busy port is known at once. Early connections wait in its backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Resolved first, so that an address which is refused is never open even for a moment.
        found = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        address = found[0][4]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise StartupError(
                f"anyone who reaches {host or 'this machine'} could use the server: set --api_key or "
                "SAMEBITS_API_KEY, or pass --allow_keyless"
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {cause}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then drops a client that has vanished or stopped reading, which aborts its request.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_MILLISECONDS)
    return listener
