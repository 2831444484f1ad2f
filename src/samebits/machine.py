"""This machine's cores, memory and cache folder, as far as this process may use them."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def cache_folder() -> Path:
    return Path(os.environ.get("SAMEBITS_CACHE_DIR") or platformdirs.user_cache_dir("samebits"))


def usable_cores() -> int:
    cores = os.process_cpu_count() or 1
    for quota, period in _cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        cores = min(cores, math.ceil(quota / period))
    return cores


def share_of_cores(index: int, count: int) -> list[int]:
    """Threads spin while they wait, so each of several processes does best on cores of its own."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[index * len(cores) // count : (index + 1) * len(cores) // count] * (len(cores) >= count)


def usable_memory() -> int:
    limits = _cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for (limit,) in limits)])


def _cgroup_limits(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each enclosing cgroup that sets a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (CGROUP_ROOT / controller, v1_files) if controllers else (CGROUP_ROOT, v2_files)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):
                words = " ".join((root / folder / name).read_text() for name in files).split()
                if words[0].isdigit():  # No limit is "max", or -1.
                    yield [int(word) for word in words]
