"""Stages as processes on this machine."""

import socket
import subprocess
import sys

from samebits.backends.device import Seat
from samebits.machine import share_of_cores
from samebits.pipeline.remote import Placed


def place_locally(index: int, num_stages: int, num_threads: int, seat: Seat) -> Placed:
    """It ends when its connection closes, and so cannot outlive this process."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "samebits.pipeline", str(theirs.fileno())]
        # In a group of its own, so that Ctrl-C reaches only the engine, which drains first.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
        )

    def end() -> None:
        process.kill()
        process.wait()

    cores = share_of_cores(index, num_stages)
    own_seat = (seat.number * num_stages + index, seat.total * num_stages)
    return Placed(ours, own_seat, cores if len(cores) >= num_threads else [], end)
