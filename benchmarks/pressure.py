"""What running short of KV memory costs: preemption, restoring from a tier, a long queue, a long prompt."""

import random
import statistics
import tempfile
import time
from array import array

from harness import STREAMED, command, drive, gaps, print_table
from servers import serving
from workloads import PRESSURE, TIGHT_POOL, TOKEN_IDS, Workload

from samebits import LLM
from samebits.core.geometry import Geometry
from samebits.core.kv_cache import KvCache
from samebits.core.plan import Sampling, Token
from samebits.core.scheduler import Scheduler
from samebits.core.sequence import Request, Sequence
from samebits.core.step import Limits
from samebits.text.detokenizer import Detokenizer, TextRules

rng = random.Random()


def preemption(model, repeats):
    workload, rows = PRESSURE, []
    for name, tiers in (("No lower tier", {}), ("Host tier", {"host_cache_size": "200MB"})):
        with serving(model, {"kv_cache_config": TIGHT_POOL | tiers}) as server:
            rates = [workload.rate(drive(server.url, workload.bodies(rng))) for _ in range(repeats)]
            counts = [
                server.metric(f"{metric}_total") / repeats for metric in ("preemptions", "recomputed_tokens")
            ]
            rows.append([name, statistics.median(rates), *counts])
    print_table(["16 x 128/256 in 2,048 tokens of KV", "Tokens/s", "Preemptions", "Tokens recomputed"], rows)


def restoring(model, repeats):
    """Two prompts take turns in a pool that holds one."""
    rows, prompts = [], [rng.choices(TOKEN_IDS, k=2000) for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        tiers = {
            "Host": {"host_cache_size": "1GB"},
            "Disk": {"disk_cache_size": "1GB", "disk_cache_path": folder},
        }
        for name, tier in tiers.items():
            with LLM(model, max_seq_len=2016, kv_cache_config={"max_tokens": 2048} | tier) as llm:
                times = []
                for prompt in prompts * (1 + repeats):
                    times.append(1000 * llm.generate(prompt, {"max_tokens": 1}, False).timings.finished)
                    time.sleep(0.5)  # For the disk's writes to finish.
            computed, restored = min(times[:2]), statistics.median(times[2:])
            rows.append([name, computed, restored, f"{computed / restored:.1f}"])
    print_table(["First token of a 2,000-token prompt", "Computed, ms", "Restored, ms", "Ratio"], rows)


def scheduling_cost(num_running, num_waiting):
    cache = KvCache(Geometry(num_running * 64, 32), "")
    scheduler, token = Scheduler(cache, Limits(num_running, 8192)), Token(7, 0.0, 0, [], [], "0")
    for _ in range(num_running + num_waiting):
        request = Request(array("i", rng.choices(TOKEN_IDS, k=8)), Sampling(), 2048)
        Sequence(request, Detokenizer(TextRules(lambda _: b"x")))
        scheduler.add(request)
    times = []
    for _ in range(300):
        start = time.perf_counter()
        scheduler.schedule()
        scheduler.apply([token] * scheduler.in_flight[0].num_reads)
        scheduler.take_changed()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def scheduling(model, repeats):
    rows = [
        [
            f"{running:,} running",
            *(min(scheduling_cost(running, waiting) for _ in range(repeats)) for waiting in (100, 10_000)),
        ]
        for running in (32, 1000)
    ]
    print_table(["The core's µs a step", "100 waiting", "10,000 waiting"], rows)


def long_prompt(model, repeats):
    rows, arrives = [], 3.0
    with serving(model, {}) as server:
        for index in range(repeats):
            bodies = Workload(32, 128, 256, STREAMED).bodies(rng) + Workload(1, 4000, 1).bodies(rng)
            *streams, prompt = drive(server.url, bodies, [0] * 32 + [arrives]).replies
            found = [pair for stream in streams for pair in gaps(stream.token_times)]
            usual = statistics.median(gap for at, gap in found if arrives - 0.5 < at < arrives)
            longest = max(gap for at, gap in found if arrives < at < prompt.finished_at + 0.1)
            rows.append([f"Run {index + 1}", 1000 * usual, 1000 * longest, f"{longest / usual:.1f}"])
    print_table(["32 streams, and a 4,000-token prompt", "Usual gap, ms", "Longest, ms", "Ratio"], rows)


if __name__ == "__main__":
    command([preemption, restoring, scheduling, long_prompt], __doc__)()
