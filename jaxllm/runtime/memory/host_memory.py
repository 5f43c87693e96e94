"""Host memory: how much more this process can take, and giving it back."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class _Cgroup(NamedTuple):
    limit_bytes: int
    held_bytes: int  # what it uses, less the file cache, which the kernel drops on demand


def available_host_bytes(root: Path = Path("/")) -> int:
    headrooms = (max(0, group.limit_bytes - group.held_bytes) for group in _cgroups(root))
    return min([psutil.virtual_memory().available, *headrooms])


def cgroup_limit_bytes(root: Path = Path("/")) -> int | None:
    """The lowest limit of this process's cgroups, if it is below the host's memory."""
    total = psutil.virtual_memory().total
    return min((x.limit_bytes for x in _cgroups(root) if x.limit_bytes < total), default=None)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def release_host_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which on a CPU is most of a small model."""
    with suppress(OSError, AttributeError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def _cgroups(root: Path) -> Iterator[_Cgroup]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # Every ancestor's limit applies, and a container may see only the top of the tree.
        relative = Path(group.lstrip("/"))
        for path in (relative, *relative.parents):
            if found := _read_cgroup(mount / path, is_v1=bool(controllers)):
                yield found


def _read_cgroup(folder: Path, is_v1: bool) -> _Cgroup | None:
    stats = dict(row.partition(" ")[::2] for row in _read(folder / "memory.stat").splitlines())
    if is_v1:  # the second covers ancestors that are out of sight
        limits = _read(folder / "memory.limit_in_bytes"), stats.get("hierarchical_memory_limit", "")
        usage, prefix = _read(folder / "memory.usage_in_bytes"), "total_"
    else:  # above the second, the kernel throttles the process until it has shrunk
        limits = _read(folder / "memory.max"), _read(folder / "memory.high")
        usage, prefix = _read(folder / "memory.current"), ""
    numbers = [int(limit) for limit in limits if limit.isdecimal()]
    if not numbers or not usage.isdecimal():
        return None
    # A checkpoint that has been read twice is on the active list.
    cache = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return _Cgroup(min(numbers), int(usage) - cache)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
