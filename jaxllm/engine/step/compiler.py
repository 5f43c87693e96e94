"""Compiles a table of programs ahead of time, lazily or all at once, and runs them."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax

from jaxllm._reporting import progress_bar
from jaxllm.runtime.compile_cache import enable_disk_cache
from jaxllm.runtime.devices import UNTUNED, Devices, Program
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.threads import Workers

Key = tuple[str, int]  # a name, and a bucket or 0

_TUNED = (("decode", 1), ("logits", 1))  # the others' matmuls go to cuBLAS
_MAX_THREADS = 8
_MAX_CONCURRENT_TOKENS, _MIN_GRAPHLESS_TOKENS = 32, 4096


class Compiler:
    """Any thread may compile."""

    def __init__(
        self, programs: Mapping[Key, Program], devices: Devices, team: Team, show_progress: bool
    ) -> None:
        self._programs, self.devices, self._team = dict(programs), devices, team
        self._show_progress = show_progress and not team.rank
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self.busy_threads: set[int] = set()
        self._tunes = True
        enable_disk_cache()

    def finish_tuning(self) -> None:
        """XLA tunes a matmul on a copy of its matrix, for which a full card has no room.

        So every host compiles the programs that gain by it now, before the weights are loaded.
        """
        keys = [key for key in self._programs if key in _TUNED]
        with Workers(_MAX_THREADS) as workers:
            results = [self._start(key, workers) for key in keys]
            self._compiled |= {key: result() for key, result in zip(keys, results, strict=True)}
        self._tunes = False

    def add(self, programs: Iterable[tuple[Key, Program]]) -> None:
        """For a feature that has programs of its own. Warm-up then compiles them too."""
        self._programs.update(programs)

    def run(self, name: str, bucket: int = 0, /, **inputs: Any) -> Any:
        """The program takes those of `inputs` that it declares."""
        if (key := (name, bucket)) not in self._compiled:
            self.compile([key])
        return self._compiled[key](*map(inputs.__getitem__, self._programs[key].inputs))

    def compile(self, keys: Iterable[Key] | None = None) -> None:
        """Compiles, in parallel, those of `keys` that are not compiled yet. None means all."""
        missing = [key for key in keys or self._programs if key not in self._compiled]
        if missing:
            self.busy_threads.add(threading.get_ident())
            try:
                self._compile(missing)
            finally:
                self.busy_threads.discard(threading.get_ident())

    def _compile(self, missing: list[Key]) -> None:
        show = self._show_progress
        bar = progress_bar("Compiling", len(missing), "program", show=show, keep=False)
        followers = self._team.ask("compile", missing)
        with bar, FewerCollections(), Workers(_MAX_THREADS) as workers:
            results = [self._start(key, workers) for key in missing]
            followers()  # or a step that waited for their compiling would seem to hang
            for key, result in zip(missing, results, strict=True):
                self._compiled.setdefault(key, result())  # another thread's may be running
                bar.update()

    def lower(self, key: Key, platform: str | None = None) -> jax.stages.Lowered:
        return self.devices.lower(self._programs[key], f"{key[0]}_{key[1]}", platform)

    def forget(self) -> None:
        self._compiled.clear()
        self.devices.forget_programs()

    def _start(self, key: Key, workers: Workers) -> Callable[[], jax.stages.Compiled]:
        """Tracing holds the GIL, so only XLA's part goes to the threads."""
        devices, options = self.devices, None
        if devices.local[0].platform == "gpu":
            options = gpu_options(key, devices.count) | devices.compiler_options
            options |= {} if self._tunes else UNTUNED
        return workers.start(partial(self.lower(key).compile, options))


def gpu_options(key: Key, num_devices: int = 1) -> dict[str, Any]:
    name, bucket = key
    options: dict[str, Any] = {
        # cuBLAS needs no autotuning and is faster, except for a single row.
        "xla_gpu_enable_triton_gemm": bucket == 1,
        # It hands kernels views into other buffers, less aligned than Mosaic's 256 bytes.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # XLA assumes that it has 80% of the GPU, so beside a full cache it would recompute in vain.
        "xla_disable_hlo_passes": "rematerialization",
    }
    # Small kernels then run beside each other. Larger steps lose by it, and collectives must not
    # overtake each other.
    if name == "decode" and bucket <= _MAX_CONCURRENT_TOKENS and num_devices == 1:
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    # The GPU would wait some milliseconds while a graph is patched, and these kernels are long.
    if name == "mixed" and bucket >= _MIN_GRAPHLESS_TOKENS:
        options["xla_gpu_enable_command_buffer"] = ""
    return options
