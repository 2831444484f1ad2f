"""`samebits serve`, and the `worker` that it starts when there are several."""

import importlib
import json
import os
import signal
import socket
import sys
import threading
from typing import Any

import click

from samebits.backends.device import ALONE, Seat
from samebits.cli.disaggregated import run_router
from samebits.cli.listening import listen, server_options
from samebits.cli.process import prepare_process
from samebits.cli.settings import read_settings, setting_options
from samebits.cluster.supervisor import supervised_workers
from samebits.config import Settings
from samebits.engine.startup import start_engine
from samebits.server.keys import Keys


@click.command()
@click.argument("model", required=False)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
@click.option("--served_model_name", help="The name that requests use.  [default: MODEL]")
@click.option(
    "--prefill_workers", type=click.IntRange(0), default=0, help="Processes that only compute prompts."
)
@click.option("--decode_workers", type=click.IntRange(1), help="Processes that generate, behind a router.")
def serve(
    model: str | None,
    host: str,
    port: int,
    served_model_name: str | None,
    prefill_workers: int,
    decode_workers: int | None,
    api_key: str | None,
    admin_key: str | None,
    allow_keyless: bool,
    shutdown_grace: float,
    log_level: str,
    **flags: Any,
) -> None:
    """Serve MODEL, a folder or a Hugging Face id, with OpenAI's API."""
    prepare_process(log_level)
    keys, settings = Keys(api_key, admin_key), read_settings(model, **flags)
    listener, name = listen(host, port, bool(api_key) or allow_keyless), served_model_name or settings.model
    if not (prefill_workers or decode_workers):
        _run_engine(settings, listener, name, keys, shutdown_grace)
        return
    options = {"name": name, "keys": [api_key, admin_key], "log_level": log_level, "grace": shutdown_grace}
    with supervised_workers(settings, prefill_workers, decode_workers or 1, options) as (config, workers):
        run_router(config, listener, keys, shutdown_grace, local=workers)


serve.params += server_options() + setting_options()


@click.command(hidden=True)
def worker() -> None:
    """Serve as the supervisor orders on standard input, until that closes."""
    orders = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    prepare_process(orders["log_level"], orders["label"])
    if orders["cores"]:
        os.sched_setaffinity(0, orders["cores"])
    listener = socket.socket(fileno=orders["listener"])
    _run_engine(
        Settings.parse(orders["settings"]),
        listener,
        orders["name"],
        Keys(*orders["keys"]),
        orders["grace"],
        f"Process {os.getpid()} runs",
        Seat(*orders["seat"]),
        orders.get("is_exposed", False),
    )


def _exit_with_supervisor() -> None:
    os.read(0, 1)
    # The supervisor gives it a group of its own, which may include the compiler. Any other is not ours.
    (os.killpg if os.getpgrp() == os.getpid() else os.kill)(os.getpid(), signal.SIGKILL)


def _run_engine(
    settings: Settings,
    listener: socket.socket,
    name: str,
    keys: Keys,
    grace: float,
    verb: str = "Serving",
    seat: Seat = ALONE,
    is_exposed: bool = False,
) -> None:
    # The web framework takes as long to import as a small model does to load.
    threading.Thread(target=importlib.import_module, args=["samebits.server.app"]).start()
    engine, info, controls = start_engine(settings, seat)
    try:
        from samebits.server.app import create_app
        from samebits.server.lifecycle import Server
        from samebits.server.service import Service

        service = Service(engine, info, controls, name)
        app = create_app(service, keys, is_exposed)
        Server(app, service, grace, f"{verb} {name} ({info.fingerprint})").run([listener])
    finally:
        engine.shutdown()
