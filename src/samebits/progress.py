"""The progress bar."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's own lock is shared between processes, and making one starts another interpreter to track it."""


Bar.set_lock(threading.RLock())
