"""Stages as Ray actors. Each serves the same calls as a local one, over a TCP connection of our own."""

import secrets
import socket
from contextlib import ExitStack
from functools import partial

from samebits.backends.device import ALONE
from samebits.config import Settings
from samebits.errors import StartupError
from samebits.machine import cache_folder
from samebits.pipeline.handshake import accept_engine, connect_to_stage
from samebits.pipeline.ray_cluster import Actor, Reservation, join_cluster, node_address
from samebits.pipeline.remote import Placed
from samebits.pipeline.stage import serve_stage
from samebits.transfer.cluster_key import ClusterKey
from samebits.transfer.sockets import listen


class SamebitsStage:
    """Its name is what Ray's tools and `ps` show."""

    def listen(self) -> tuple[str, int]:
        host = node_address()
        self._listener = listen(host)
        return host, self._listener.getsockname()[1]

    def serve(self, secret: bytes) -> None:
        with self._listener:
            connection = accept_engine(self._listener, secret)
        serve_stage(connection)


def place_on_ray(settings: Settings) -> list[Placed]:
    num_stages = settings.pipeline_parallel_size
    join_cluster()
    # Derived, so the key itself stays on this machine.
    secret = ClusterKey(cache_folder()).mac(b"stage", secrets.token_bytes(16))
    # Stages that divide their node's cores get more of them on separate nodes.
    divides_cores = settings.device != "cuda" and "num_threads" not in settings.model_fields_set
    room = Reservation("pipeline stage", num_stages, settings, 1, "SPREAD" if divides_cores else "PACK")
    with ExitStack() as undo:
        undo.callback(room.close)
        actors = [room.place(index, SamebitsStage) for index in range(num_stages)]
        connections = [undo.enter_context(_connect(actor, secret)) for actor in actors]
        undo.pop_all()
    # Ray shows each actor its own GPU alone, and does not say which cores are whose.
    return [
        Placed(connection, ALONE, [], partial(room.end, actor), share)
        for actor, connection, share in zip(actors, connections, room.shares, strict=True)
    ]


def _connect(actor: Actor, secret: bytes) -> socket.socket:
    try:
        address = actor.call("listen")
        actor.start("serve", secret)
        return connect_to_stage(address, secret)
    except OSError as error:
        raise StartupError(f"cannot reach a stage on Ray: {error}") from None
