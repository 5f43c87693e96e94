"""Host memory: how much more this process can take, and giving it back."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The files for a cgroup's limit and usage, and the line of memory.stat for reclaimable cache.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")


def available_host_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_cgroup_headrooms(root)])


def release_host_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which on a CPU is most of a small model."""
    with suppress(OSError, AttributeError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, usage_file, cache_line = _CGROUP_V1 if controllers else _CGROUP_V2
        # Every ancestor's limit applies, and a container may see only the top of the tree.
        relative = Path(group.lstrip("/"))
        for folder in (mount / path for path in (relative, *relative.parents)):
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                stats = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                yield int(limit) - int(usage) + int(stats.get(cache_line, 0))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
