"""How far a step would scale: each op is timed on one thread, and divided by its number of tasks.

That assumes that memory keeps up with the cores. Python's share runs beside the kernels, on one core.
"""

import math
import random
import time

from checkpoints import three_models
from harness import NO_DRAFTS, command, drive_python, print_table
from workloads import Workload

from samebits import LLM
from samebits.backends.cpu.threads import MAX_PHASES, Team

BARRIER_SECONDS = 1e-6  # An allowance for each op.
CORES = (16, 64)
STEPS = {
    "1 stream at 200": Workload(1, 200, 8),
    "1 stream at 4,000": Workload(1, 4000, 8),
    "32 streams": Workload(32, 8, 8),
    "512 prompt tokens": Workload(1, 512, 1),
}


class Stopwatch:
    """Makes a team of one thread finish a step one phase at a time."""

    def __init__(self):
        self.steps, self._team, self._next, self._finish = [], None, 0, Team.finish
        Team.finish = lambda team, end: self.finish(team, end)

    def finish(self, team, end):
        phases = []
        for number in range(self._next if self._team is team else 0, end):
            start, phase = time.perf_counter(), team._phases[number % MAX_PHASES]
            self._finish(team, number + 1)
            phases.append((time.perf_counter() - start, int(phase["end"] - phase["start"])))
        self._team, self._next = team, end
        self.steps += [phases] * bool(phases)


def speed_up(phases, cores):
    divided = (seconds * math.ceil(tasks / cores) / tasks + BARRIER_SECONDS for seconds, tasks in phases)
    return sum(seconds for seconds, _ in phases) / sum(divided)


def describe(phases, host_seconds):
    total = sum(seconds for seconds, _ in phases)
    by_tasks, passed = sorted(phases, key=lambda phase: phase[1]), 0
    median = next(tasks for seconds, tasks in by_tasks if (passed := passed + seconds) >= total / 2)
    serial = sum(seconds for seconds, tasks in phases if tasks == 1)
    shares = (f"{seconds / total:.1%}" for seconds in (serial, host_seconds))
    return [float(median), *shares, *(f"{speed_up(phases, cores):.0f}" for cores in CORES)]


def measure(models):
    rows = []
    for name, (folder, settings) in models.items():
        with LLM(folder, num_threads=1, **settings, **NO_DRAFTS) as llm:
            for step, workload in STEPS.items():
                watch.steps.clear()
                run = drive_python(llm, workload.bodies(random.Random()))
                kernels = sum(seconds for phases in watch.steps for seconds, _ in phases)
                host = (run.seconds - kernels) / len(watch.steps)
                # Requests start a step or two apart, so the very last steps lack some of them.
                rows.append([f"{name}, {step}", *describe(watch.steps[-4:][0], host)])
    header = [
        "Step",
        "Tasks in the median op",
        "In ops of one task",
        "Python",
        *(f"On {n} cores" for n in CORES),
    ]
    print_table(header, rows)


def given(model, repeats):
    measure({"The model": (model, {})})


def larger(model, repeats):
    with three_models(model) as models:
        measure({name: found for name, found in models.items() if found[0] != model})


if __name__ == "__main__":
    watch = Stopwatch()
    command([given, larger], __doc__)()
