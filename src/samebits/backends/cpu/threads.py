"""The threads that run steps. The caller is one of them; `kernels/team.py` is the other half."""

import threading

import numpy as np

from samebits.backends.cpu import layout
from samebits.backends.cpu.library import Library
from samebits.backends.cpu.memory import reserve

FOREVER = 2**62
MAX_PHASES = 2**16  # Queued at once: enough for 400 layers of experts at the largest max_num_tokens.


class Team:
    """Helpers start on a step as soon as it is submitted. The caller joins in while it waits.

    So Python's share of a step runs on a core that would otherwise compute, with no task in hand
    for the others to wait on.
    """

    def __init__(self, library: Library, size: int) -> None:
        self._library, self.size = library, size
        self._counters = reserve(8 * (layout.FIRST_CLAIM + size * layout.COUNTER_STRIDE), "threads", False)
        self._phases = np.zeros(MAX_PHASES, layout.PHASE)
        fields = (size, self._counters.ctypes.data, self._phases.ctypes.data, MAX_PHASES, 0)
        self._record = np.array(fields, layout.TEAM)
        self._address = self._record.ctypes.data
        self._submitted = 0
        self._closed = False
        self._wake = threading.Condition()
        self._helpers = [
            threading.Thread(target=self._help, args=[index], name=f"samebits-cpu-{index}", daemon=True)
            for index in range(1, size)
        ]
        for helper in self._helpers:
            helper.start()

    def submit(self, ops: np.ndarray, step: int) -> int:
        """Queue the step at this address. Return what to pass to `finish`."""
        with self._wake:
            self._submitted = int(self._library.submit(self._address, ops.ctypes.data, len(ops), step))
            self._wake.notify_all()
        return self._submitted

    def finish(self, end: int) -> None:
        self._library.work(self._address, 0, end, 0)

    def close(self) -> None:
        """Return once no thread can touch a step's memory."""
        self.finish(self._submitted)
        with self._wake:
            self._closed = True
            self._wake.notify_all()
        for helper in self._helpers:
            helper.join()

    def _help(self, index: int) -> None:
        reached = 0
        while True:
            with self._wake:
                while self._submitted <= reached and not self._closed:
                    self._wake.wait()
                if self._closed:
                    return
            # Under load this call does not return, so a helper does not queue for the GIL.
            reached = self._library.work(self._address, index, FOREVER, 0)
