"""The log and the signals of a process that runs an engine or a router."""

import logging
import signal
import sys

UPSTREAM_LEVELS = {"trace": "debug", "verbose": "debug", "internal_error": "critical"}


def prepare_process(log_level: str, label: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {label and f'[{label}] '}%(message)s")
    logging.getLogger("samebits").setLevel(UPSTREAM_LEVELS.get(log_level, log_level).upper())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinds start-up, and so ends its children too.
