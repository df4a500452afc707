"""How many cores this process may keep busy, given its affinity mask and its cgroups' quotas."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# With any of these, OpenMP pins the thread that loads it, whose mask then shows only its own place.
_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def usable_cores(root: Path = Path("/")) -> int:
    """A quota is rounded down: threads that spin would overrun it, and all be stopped together."""
    quotas = (quota for folder in _cgroup_folders(root) if (quota := _quota(folder)) is not None)
    return max(1, min([_allowed_cores(), *quotas]))


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity") and not any(map(os.environ.get, _PINNING_VARIABLES)):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's cgroup and all its visible ancestors, since each one's quota binds it."""
    paths: dict[str, Path] = {}  # by controller, which is empty in version 2
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    # A container may see only a subtree, so a mount names the cgroup that is at its top.
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, place, kind, options in re.findall(mounts, _read(root / "proc/self/mountinfo"), re.M):
        if kind == "cgroup" and "cpu" not in options.split(","):
            continue
        own, top = paths.get("cpu" if kind == "cgroup" else ""), _unescape(top)
        if own and own.is_relative_to(top) and ".." not in (inner := own.relative_to(top)).parts:
            mount = root / _unescape(place).lstrip("/")
            yield from (mount / cgroup for cgroup in (inner, *inner.parents))


def _quota(folder: Path) -> int | None:
    """In whole cores. Without a quota, version 2 says "max" and version 1 says -1."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    match [word for name in names for word in _read(folder / name).split()]:
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None


def _unescape(mount_field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount_field)


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
