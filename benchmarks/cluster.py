"""What several workers cost and give: a transfer, the router, isolation from long prompts, a failover."""

import random
import statistics
import threading
import time
from functools import partial

from harness import NO_DRAFTS, STREAMED, command, drive, gaps, medians, print_table, take_turns
from servers import serving
from workloads import TOKEN_IDS, WORKLOADS, Workload

from samebits import LLM

rng = random.Random()


def transfer(model, repeats):
    """From submission to the first token, so the figure includes the decode worker's one step."""
    settings = NO_DRAFTS | {"cache_transceiver_config": {"backend": "DEFAULT"}, "max_seq_len": 2048}
    settings |= {"kv_cache_config": {"max_tokens": 2112}}
    laps = []
    with LLM(model, **settings) as prefill, LLM(model, **settings) as decode:
        for _ in range(repeats + 1):
            prompt = rng.choices(TOKEN_IDS, k=2000)
            first = prefill.generate(
                prompt, None, False, disaggregated_params={"request_type": "context_only"}
            )
            first.disaggregated_params.request_type = "generation_only"
            second = decode.generate(
                prompt, {"max_tokens": 1}, False, disaggregated_params=first.disaggregated_params
            )
            laps.append([1000 * result.timings.first_token for result in (first, second)])
    computed, moved = medians(laps[1:])
    print_table(
        ["First token of", "Computed, ms", "Moved, ms", "Ratio"],
        [["2,000 tokens", computed, moved, f"{moved / computed:.3f}"]],
    )


def router(model, repeats):
    with serving(model, {}, flags=["--decode_workers", "1"]) as cluster:
        urls, short = (cluster.workers()[0], cluster.url), Workload(1, 8, 1)
        laps = [[1000 * drive(url, short.bodies(rng)).seconds for url in urls] for _ in range(40)]
        direct, routed = medians(laps)
        rows = [["First token, ms", f"{direct:.1f}", f"{routed:.1f}", f"{routed - direct:+.1f} ms"]]
        for name in ("batch", "rollouts"):
            runs = {url: (WORKLOADS[name], partial(drive, url)) for url in urls}
            direct, routed = take_turns(runs, repeats).values()
            rows.append([f"{name}, tokens/s", direct, routed, f"{direct / routed - 1:+.0%} time"])
    print_table(["One replica", "Direct", "Routed", "Added"], rows)


def streams_beside(url, num_prompts):
    """The gaps of eight streams, and their rate, while a 1,000-token prompt arrives every second."""
    bodies = Workload(8, 32, 400, STREAMED).bodies(rng) + Workload(num_prompts, 1000, 1).bodies(rng)
    streams = drive(url, bodies, [0] * 8 + [0.5 + second for second in range(num_prompts)]).replies[:8]
    found = [gap for stream in streams for at, gap in gaps(stream.token_times) if at - gap > 0.5]
    return found, 8 * 400 / max(stream.finished_at for stream in streams)


def p99_gap(laps):
    return 1000 * statistics.quantiles([gap for found, _ in laps for gap in found], n=100)[-1]


def isolation(model, repeats):
    rows = []
    for name, flags in (("One server", []), ("Prefill + decode", ["--prefill_workers", "1"])):
        with serving(model, {}, flags=flags) as server:
            laps = [streams_beside(server.url, num_prompts) for num_prompts in [0, 4] * repeats]
        quiet, loaded = p99_gap(laps[::2]), p99_gap(laps[1::2])
        rate = statistics.median(rate for _, rate in laps[1::2])
        rows.append([name, f"{quiet:.1f}", f"{loaded:.1f}", f"{loaded / quiet:.2f}", rate])
    print_table(["8 streams", "p99 gap alone, ms", "With long prompts", "Ratio", "Tokens/s with them"], rows)


def failover(model, repeats):
    def kill_the_busy_worker():
        max(cluster.process.children(), key=lambda child: child.cpu_percent(0.1)).kill()

    pauses = []
    with serving(model, {}, flags=["--decode_workers", "2"]) as cluster:
        for _ in range(repeats):
            threading.Timer(0.7, kill_the_busy_worker).start()
            (stream,) = drive(cluster.url, Workload(1, 128, 200, STREAMED).bodies(rng)).replies
            pauses.append(max(gap for _, gap in gaps(stream.token_times)))
            while cluster.metric("workers_healthy") < 2:
                time.sleep(0.1)
        print(
            f"After {cluster.metric('failovers_total'):.0f} kills, the longest pause: {max(pauses):.2f} s.\n"
        )


if __name__ == "__main__":
    command([transfer, router, isolation, failover], __doc__)()
