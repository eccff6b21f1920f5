"""The machine and the process: the CPU's name, how much of it may be used, memory and fork."""

import ctypes
import math
import os
import platform
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def fork_safe_lock() -> threading.Lock:
    """A lock for a whole module. A fork waits for it, so that no child inherits it locked."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


def release_freed_memory() -> None:
    """Return freed memory to the system: glibc would keep the gaps between packed weights."""
    if platform.system() == "Linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def total_memory() -> int:
    """The machine's, in bytes. 0 on Windows."""
    if sys.platform == "win32":
        return 0
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory() -> int:
    """The most resident memory that the process has held, in bytes. 0 on Windows."""
    if sys.platform == "linux":  # there, getrusage would include the parent's peak
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    """Only Linux can, and not in every sandbox. Elsewhere the peak stays that of the whole run."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs the process may use, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Round the quota down, because one throttled thread holds up all the others.
    return min([allowed or 1, *(max(math.floor(quota), 1) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas of this process's control group and of the groups above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text()
    except OSError:
        return
    for controllers, name in re.findall(r"^\d+:(.*?):/(.*)", memberships, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only cgroup version 1 lists controllers, and its files have other names.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
