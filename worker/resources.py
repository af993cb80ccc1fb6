"""The memory and cores that this process may really use, in a container too."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def free_memory(cgroup: Path = _CGROUP) -> int:
    free: int = psutil.virtual_memory().available
    for folder, limit_file, usage in (
        (cgroup, "memory.max", "anon"),
        (cgroup / "memory", "memory.limit_in_bytes", "total_rss"),  # cgroup v1
    ):
        limit, stat = _words(folder / limit_file), _words(folder / "memory.stat")
        if limit and limit[0] != "max" and usage in stat:
            # The page cache isn't counted as used: the kernel gives it back.
            free = min(free, int(limit[0]) - int(stat[stat.index(usage) + 1]))
    return free


def usable_cores(cgroup: Path = _CGROUP) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    v1 = [cgroup / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
    quota = _words(cgroup / "cpu.max") or [word for path in v1 for word in _words(path)]
    if quota and quota[0].isdigit():
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores
