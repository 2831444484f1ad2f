"""The servers of the soak, and what is done to them and read from them."""

import contextlib
import threading

import httpx
import psutil
import transformers
from live_servers import ADMIN, serving
from model_files import random_model
from support import NO_EXPIRY, eventually

NUM_CHECKPOINTS = 3  # Version v is checkpoint v modulo this, so that being one or two behind shows.
POOL = {"max_tokens": 1024, "tokens_per_block": 16}
# A restart would hide a leak, so one decode worker is never killed.
PREFILL, DECODE, SPARED = ROLES = ("prefill", "decode", "spared decode")
PAUSES = ("keep", "wait")
SETTLE_SECONDS = 120


class Deployment:
    def __init__(self, router, folders):
        self.router, self._folders = router, folders
        self._urls = dict(zip(ROLES, (worker["url"] for worker in router.workers()), strict=True))
        self._updating = threading.Lock()
        self.version_sent = self.version_agreed = 0

    def update(self, how):
        """`how` is an update's `in_flight`, or the mode of a pause around it."""
        with self._updating:
            if how in PAUSES:
                self.router.control("/pause", mode=how)
            version = self.version_sent = self.version_sent + 1
            folder = str(self._folders[version % NUM_CHECKPOINTS])
            in_flight = "recompute" if how in PAUSES else how
            self.router.control(
                "/update_weights", weight_dir=folder, weight_version=version, in_flight=in_flight
            )
            self.version_agreed = version
            self.router.control("/resume" if how in PAUSES else "/reset_prefix_cache")

    def process(self, role):
        """Of the router's own children, the one that has this worker's port."""
        port = httpx.URL(self._urls[role]).port
        for child in psutil.Process(self.router.process.pid).children():
            if any(link.status == "LISTEN" and link.laddr.port == port for link in child.net_connections()):
                return child
        raise LookupError(f"the {role} worker is not running")

    def metrics(self, role):
        return self.router.metrics(self._urls[role])

    def leftovers(self):
        """What is still held or amiss, once a deployment with no client has had time to settle."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self._unsettled(), SETTLE_SECONDS)
        return self._unsettled()

    def resident_bytes(self):
        processes = {role: self.process(role) for role in (PREFILL, SPARED)}
        processes["router"] = psutil.Process(self.router.process.pid)
        return {name: process.memory_info().rss for name, process in processes.items()}

    def _unsettled(self):
        found = [
            str(worker) for worker in self.router.workers() if worker["problem"] or worker["open_requests"]
        ]
        if found:
            return found
        gauges = ("kv_cache_used_blocks", "requests_running", "requests_waiting")
        for role in ROLES:
            metrics = self.metrics(role)
            found += [f"{role}: {name} is {metrics[name]:g}" for name in gauges if metrics[name]]
        return found


@contextlib.contextmanager
def deployed(scratch):
    """The deployment, and a reference server for each checkpoint."""
    transformers.logging.disable_progress_bar()
    folders = [scratch / f"checkpoint-{seed}" for seed in range(NUM_CHECKPOINTS)]
    for seed, folder in enumerate(folders):
        random_model(folder, seed=seed)
    plain = {
        "kv_cache_config": {"enable_block_reuse": False, "max_tokens": 8192},
        "disable_overlap_scheduler": True,
        "speculative_config": None,
    }
    workers = ("--prefill_workers", "1", "--decode_workers", "2")
    tight = {"kv_cache_config": POOL, "max_num_tokens": 128} | NO_EXPIRY
    with contextlib.ExitStack() as stack:
        references = [stack.enter_context(serving(folder, num_threads=1, **plain)) for folder in folders]
        router = stack.enter_context(serving(folders[0], *ADMIN, *workers, num_threads=1, **tight))
        yield Deployment(router, folders), references
