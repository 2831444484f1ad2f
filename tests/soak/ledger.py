"""What the soak has seen, and its verdict."""

import statistics
import threading
from collections import Counter, defaultdict

from soak.load import KINDS

MIB = 1 << 20
MAX_GROWTH = 4 * MIB
MIN_MEMORY_MINUTES = 10  # In a shorter run, caches and the allocator are still warming up.

REQUIRED = (
    *(f"answers: {kind.__name__}" for kind in KINDS),
    "answers streamed",
    "answers not streamed",
    "answers with several choices",
    "answers that span an update",
    "disconnects from a stream",
    "disconnects before a reply",
    "kills of the prefill worker",
    "kills of the decode worker",
    "updates: recompute",
    "updates: drain",
    "updates: keep",
    "updates: wait",
    "signals: SIGTERM",
    "router: failovers",
    "router: handoffs",
    "spared decode: preemptions",
    "spared decode: prompt_cached_tokens",
    "spared decode: kv_transferred_tokens",
)


class Ledger:
    def __init__(self, echo):
        self.events, self.failures, self._echo = Counter(), [], echo
        self._resident = defaultdict(list)
        self._lock = threading.Lock()

    def count(self, event, times=1):
        with self._lock:
            self.events[event] += times

    def fail(self, message):
        self.failures.append(message)
        self._echo(f"FAILED: {message}")

    def note_memory(self, resident_bytes):
        for name, size in resident_bytes.items():
            self._resident[name].append(size)

    @property
    def num_kills(self):
        return sum(count for event, count in self.events.items() if event.startswith("kills"))

    def missing(self):
        return [event for event in REQUIRED if not self.events[event]]

    def close(self, minutes):
        for event in self.missing():
            self.fail(f"there were no {event}")
        for event, count in sorted(self.events.items()):
            self._echo(f"{count:10,} {event}")
        if minutes < MIN_MEMORY_MINUTES:
            self._echo(f"Memory is not judged in a run of under {MIN_MEMORY_MINUTES} minutes.")
        else:
            self._judge_memory()

    def _judge_memory(self):
        if not self._resident:
            self.fail("memory was never measured")
        for name, sizes in self._resident.items():
            third = max(1, len(sizes) // 3)
            early, late = statistics.median(sizes[:third]), statistics.median(sizes[-third:])
            self._echo(
                f"{name}: {early / MIB:.1f} MiB resident, then {late / MIB:.1f} ({len(sizes)} samples)"
            )
            if late - early > MAX_GROWTH:
                self.fail(f"the memory of the {name} process grew by {(late - early) / MIB:.1f} MiB")
