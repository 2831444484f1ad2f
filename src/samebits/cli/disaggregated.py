"""`samebits disaggregated`"""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from samebits.cli.listening import listen, server_options
from samebits.cli.process import prepare_process
from samebits.cli.yaml_files import locate, read_yaml
from samebits.cluster.config import RouterConfig
from samebits.cluster.supervisor import Supervised
from samebits.config import drop_inert
from samebits.errors import InvalidRequestError, StartupError
from samebits.machine import cache_folder
from samebits.schema import path_in
from samebits.server.keys import Keys
from samebits.transfer.cluster_key import ClusterKey

logger = logging.getLogger(__name__)


@click.command()
@click.option(
    "-c", "--config", "--config_file", "path", type=Path, required=True, help="The router's YAML file."
)
@click.option("-t", "--server_start_timeout", hidden=True)
@click.option("--metrics_log_interval", hidden=True)
@click.option("-m", "--metadata_server_config_file", hidden=True)
@click.option("-r", "--request_timeout", hidden=True)
@click.option("-s", "--schedule_style", type=click.Choice(["context_first"]), hidden=True)
def disaggregated(
    path: Path,
    api_key: str | None,
    admin_key: str | None,
    allow_keyless: bool,
    shutdown_grace: float,
    log_level: str,
    **upstream: str | None,
) -> None:
    """Route requests over running workers. SIGHUP reloads their list."""
    prepare_process(log_level)
    keys = Keys(api_key, admin_key)
    if upstream["metadata_server_config_file"]:
        raise StartupError("--metadata_server_config_file: discovery through etcd is not supported")
    drop_inert({name: value for name, value in upstream.items() if value}, frozenset(upstream))
    config = _read(path)
    listener = listen(config.hostname, config.port, bool(api_key) or allow_keyless)
    run_router(config, listener, keys, shutdown_grace, lambda: _read(path))


disaggregated.params += server_options()


def run_router(
    config: RouterConfig,
    listener: socket.socket,
    keys: Keys,
    grace: float,
    reread: Callable[[], RouterConfig] | None = None,
    local: Sequence[Supervised] = (),
) -> None:
    # Imported here, since a plain server starts sooner without them.
    from samebits.cluster.fleet import Fleet
    from samebits.cluster.router import routes
    from samebits.server.application import assemble
    from samebits.server.lifecycle import Server

    fleet = Fleet(config, ClusterKey(cache_folder()), bool(keys.api))

    def reload(reread: Callable[[], RouterConfig]) -> None:
        try:
            fleet.configure(reread())
            logger.info("The list of workers is reloaded; a new hostname or port would need a restart")
        except StartupError as error:
            logger.error("The list of workers stays as it was: %s", error)

    def connect() -> None:
        loop = asyncio.get_running_loop()
        if reread:
            loop.add_signal_handler(signal.SIGHUP, reload, reread)
        for worker in local:  # Its port stays open while it restarts, so nothing else would tell.
            worker.on_exit = lambda url: fleet.give_up_from_thread(loop, url)

    fleet.on_start = connect
    app = assemble(routes, fleet, keys)
    Server(app, fleet, grace, "Serving as a router").run([listener])


def _read(path: Path) -> RouterConfig:
    try:
        return RouterConfig.parse(read_yaml(path))
    except InvalidRequestError as error:
        raise StartupError(f"{locate(path, path_in(error)) or path}: {error}") from None
