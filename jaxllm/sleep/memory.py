"""What a sleeper asks of the driver and the system: to take memory back, and to count it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from jaxllm._reporting import format_bytes, logger
from jaxllm.errors import DeviceMemoryError, EngineError
from jaxllm.runtime.memory import moves
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.memory.host_memory import (
    available_host_bytes,
    release_host_memory,
    resident_bytes,
)


class SleepMemory:
    """Releasing and counting never raise, since they also come after a change has been made."""

    def __init__(self, gpu: GpuMemory | None) -> None:
        self._gpu, self.is_integrated = gpu, bool(gpu and gpu.is_integrated)
        self._has_warned = self._has_explained = False

    def release(self) -> None:
        with warning_on_failure("freed memory was not given back to other processes"):
            if self._gpu:
                self._gpu.release()
            else:
                release_host_memory()

    def start_measuring(self) -> Callable[[], tuple[float, int]]:
        """The result gives the seconds since, and the bytes freed."""
        start, before = time.perf_counter(), self._free_bytes()

        def measure() -> tuple[float, int]:
            seconds, after = time.perf_counter() - start, self._free_bytes()
            return seconds, 0 if before is None or after is None else after - before

        return measure

    def has_room_for(self, host_bytes: int) -> bool:
        try:
            moves.require_host_memory(host_bytes, "a copy")
        except EngineError:
            return False
        return True

    def require_shared(self, needs: Mapping[str, int]) -> None:
        """On an integrated GPU. Allocating too much there would starve the whole system."""
        if sum(needs.values()) > (available := available_host_bytes()):
            raise DeviceMemoryError(f"the host has {format_bytes(available)} left")

    def out_of_memory(self, needs: Mapping[str, int], error: BaseException) -> DeviceMemoryError:
        parts, free = [f"{format_bytes(size)} for {tag}" for tag, size in needs.items()], ""
        if self._gpu:
            with warning_on_failure("free memory was not counted"):
                free = f", and {format_bytes(self._gpu.allocatable_bytes())} is free"
        return DeviceMemoryError(
            f"the device is out of memory: the engine needs {' and '.join(sorted(parts))}{free}. "
            f"Nothing is lost; free some and try again ({str(error).splitlines()[0]})"
        )

    def warn_of_allocator(self) -> None:
        if self._gpu and not self._gpu.can_release and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "sleep frees GPU memory for this process only. To give it to others too, import "
                "jaxllm before JAX starts, or set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"
            )

    def explain(self, level: int) -> None:
        """Says once how a sleep differs here from what its level promises."""
        self.warn_of_allocator()
        if level == 1 and self.is_integrated and not self._has_explained:
            self._has_explained = True
            logger.info(
                "this GPU shares the host's memory, so level 1 copies no weights: it drops those "
                "that files hold, reads them again on waking, and leaves the rest in place"
            )

    def _free_bytes(self) -> int | None:
        """Up to a constant."""
        with warning_on_failure("free memory was not counted"):
            if self._gpu:
                return self._gpu.free_and_total_bytes()[0] * self._gpu.count
            return -resident_bytes()
        return None


def is_out_of_memory(error: BaseException) -> bool:
    """XLA and the driver tell only by their words."""
    words = "RESOURCE_EXHAUSTED", "out of memory"
    return isinstance(error, DeviceMemoryError) or any(word in str(error) for word in words)


@contextmanager
def warning_on_failure(consequence: str) -> Iterator[None]:
    """For a part of a change that must finish without it."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", consequence, error)
