"""Compiles a table of programs ahead of time, lazily or all at once, and runs them."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
from jax.stages import Compiled

from jaxllm._reporting import progress_bar
from jaxllm.runtime.devices import REPEATABLE, UNTUNED, Devices, Program
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.program_store import Options, ProgramStore
from jaxllm.runtime.threads import Workers, num_cores

Key = tuple[str, int]  # a name, and a bucket or 0
ENCODE = "encode_"  # and a modality: the name of a tower's programs

_TUNED = (("decode", 1), ("logits", 1), ("draft", 1))  # the others' matmuls go to cuBLAS
_DECODING = ("decode", "verify", "draft")
_MAX_THREADS, _CORES_FOR_SERVING = 16, 2
_MAX_CONCURRENT_TOKENS, _MIN_GRAPHLESS_TOKENS = 32, 4096
_MAX_CONCURRENT_WITH_ADAPTERS = 64  # their kernels then hide behind the matmuls


class Compiler:
    """Any thread may compile."""

    def __init__(
        self,
        programs: Mapping[Key, Program],
        devices: Devices,
        store: ProgramStore,
        team: Team,
        show_progress: bool,
        is_invariant: bool = False,
    ) -> None:
        self._programs, self.devices, self._store, self._team = dict(programs), devices, store, team
        self._show_progress = show_progress and not team.rank
        self._compiled: dict[Key, Compiled] = {}
        self.busy_threads: set[int] = set()
        self._tunes, self._is_invariant = True, is_invariant

    def finish_tuning(self) -> None:
        """XLA tunes a matmul on a copy of its matrix, for which a full card has no room.

        So every host compiles the programs that gain by it now, before the weights are loaded.
        """
        self._build(self.missing(_TUNED), self._compiled.setdefault)
        self._tunes = False

    def add(self, programs: Iterable[tuple[Key, Program]]) -> None:
        """For a feature that has programs of its own. Warm-up then compiles them too."""
        self._programs.update(programs)

    def run(self, name: str, bucket: int = 0, /, **inputs: Any) -> Any:
        """The program takes those of `inputs` that it declares."""
        if (key := (name, bucket)) not in self._compiled:
            self.compile([key])
        declared = self._programs[key].inputs.items()
        return self._compiled[key](*[own.select(inputs[name]) for name, own in declared])

    def missing(self, keys: Iterable[Key] | None = None) -> list[Key]:
        """Those of `keys` that this engine has, and has not compiled yet. None means all."""
        keys = self._programs if keys is None else keys
        return [key for key in keys if key not in self._compiled and key in self._programs]

    def compile(self, keys: Iterable[Key] | None = None) -> None:
        """Compiles in parallel, and on every host."""
        if missing := self.missing(keys):
            self.busy_threads.add(threading.get_ident())
            try:
                self._compile(slowest_first(missing))
            finally:
                self.busy_threads.discard(threading.get_ident())

    def compile_aside(self, keys: Iterable[Key], stop: threading.Event) -> None:
        """Compiles in the order given, on one host. Each program can run as soon as it is done."""
        num_threads = max(1, min(_MAX_THREADS, num_cores() - _CORES_FOR_SERVING))
        self._build(self.missing(keys), self._compiled.setdefault, stop.is_set, num_threads)

    def _compile(self, missing: list[Key]) -> None:
        show, results = self._show_progress, dict[Key, Compiled]()
        followers = self._team.ask("compile", missing)
        with progress_bar("Compiling", len(missing), "program", show=show, keep=False) as bar:
            self._build(missing, lambda key, x: (results.setdefault(key, x), bar.update()))
            followers()  # or a step that waited for their compiling would seem to hang
        for key, compiled in results.items():
            self._compiled.setdefault(key, compiled)  # another thread's may be running

    def _build(
        self,
        keys: list[Key],
        keep: Callable[[Key, Compiled], object],
        is_stopped: Callable[[], bool] = bool,
        num_threads: int = _MAX_THREADS,
    ) -> None:
        """Tracing holds the GIL, so only loading and XLA's part go to the threads."""
        store, options = self._store, {key: self._options(key) for key in keys}
        stored = {x: store.key(self._programs[x], _name_of(x), options[x]) for x in options}

        def load(key: Key) -> bool:
            if not is_stopped() and (compiled := store.load(stored[key])):
                keep(key, compiled)
                return True
            return False

        def finish(key: Key, lowered: jax.stages.Lowered) -> None:
            if not is_stopped():
                keep(key, store.compile(stored[key], lowered, options[key]))

        with FewerCollections(), Workers(num_threads) as workers:
            loads, waits = {key: workers.start(partial(load, key)) for key in stored}, []
            for key, is_loaded in loads.items():
                if not (is_loaded() or is_stopped() or key in self._compiled):
                    waits.append(workers.start(partial(finish, key, self.lower(key))))
            for wait in waits:
                wait()
        store.trim()

    def lower(self, key: Key, platform: str | None = None) -> jax.stages.Lowered:
        return self.devices.lower(self._programs[key], _name_of(key), platform)

    def forget(self) -> None:
        self._compiled.clear()
        self.devices.forget_programs()

    def _options(self, key: Key) -> Options:
        if self.devices.local[0].platform != "gpu":
            return None
        has_adapters = "stacks" in self._programs[key].inputs
        options = gpu_options(key, self.devices.count, has_adapters) | self.devices.compiler_options
        if self._is_invariant and key[0].startswith(ENCODE):
            return options | REPEATABLE
        return options if self._tunes else options | UNTUNED


def slowest_first(keys: Iterable[Key]) -> list[Key]:
    """XLA then works on the whole model's programs while the small ones are traced."""
    return sorted(keys, key=lambda key: (key[0] != "mixed", key[0] not in _DECODING, -key[1]))


def _name_of(key: Key) -> str:
    return f"{key[0]}_{key[1]}"


def gpu_options(key: Key, num_devices: int = 1, has_adapters: bool = False) -> dict[str, Any]:
    name, bucket = key
    options: dict[str, Any] = {
        # cuBLAS needs no autotuning and is faster, except for a single row.
        "xla_gpu_enable_triton_gemm": bucket == 1 and not name.startswith(ENCODE),
        # It hands kernels views into other buffers, less aligned than Mosaic's 256 bytes.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # XLA assumes that it has 80% of the GPU, so beside a full cache it would recompute in vain.
        "xla_disable_hlo_passes": "rematerialization",
    }
    # Small kernels then run beside each other. Larger steps lose by it, and collectives must not
    # overtake each other.
    most = _MAX_CONCURRENT_WITH_ADAPTERS if has_adapters else _MAX_CONCURRENT_TOKENS
    if name in _DECODING and bucket <= most and num_devices == 1:
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    # The GPU would wait some milliseconds while a graph is patched, and these kernels are long.
    if name == "mixed" and bucket >= _MIN_GRAPHLESS_TOKENS:
        options["xla_gpu_enable_command_buffer"] = ""
    return options
