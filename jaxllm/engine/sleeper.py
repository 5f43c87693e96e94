"""The state machine of sleep, waking and weight updates. No step may be in flight when it moves."""

import time
from collections.abc import Callable, Collection
from pathlib import Path

import jax

from jaxllm._reporting import format_bytes, logger
from jaxllm.engine.core import Engine
from jaxllm.engine.parking import ParkedState
from jaxllm.engine.runner import SlotFill
from jaxllm.errors import CheckpointError, EngineError, WeightsMissingError
from jaxllm.outputs import SleepReport
from jaxllm.sleep import moves
from jaxllm.sleep.host_memory import release_host_memory, resident_bytes
from jaxllm.weights.checkpoint import open_folder
from jaxllm.weights.folder import ModelFolder
from jaxllm.weights.layout import total_bytes
from jaxllm.weights.saving import SmallFiles, check_target, save_orbax
from jaxllm.weights.source import TensorSource
from jaxllm.weights.update_paths import open_path

MODES = ("abort", "wait", "keep")
TAGS = WEIGHTS, KV_CACHE, SCHEDULING = "weights", "kv_cache", "scheduling"


class Sleeper:
    """Sleep and wake finish or change nothing, and repeating them is harmless."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._weights, self._gpu = engine, engine.weights, engine.gpu
        self._asleep = {WEIGHTS, KV_CACHE}
        # Even at level 0, waking "weights" alone must leave time for an update.
        self._tags_awaited: set[str] = set()
        self._parked: ParkedState = []
        self._highest_version = 0
        self._has_warned = False
        # A CPU would only hold the weights twice.
        self.keeps_host_copy = self._gpu is not None

    def start(self, makes_host_copy: bool) -> None:
        if self._wake_up(TAGS).missing_weights:
            self._free_everything()
            raise CheckpointError("the checkpoint changed while the engine was starting")
        if makes_host_copy and self.keeps_host_copy:
            try:
                self._require_host_memory(0)
                self._weights.copy_to_host()  # pinning would stall running steps later
            except (EngineError, OSError, jax.errors.JaxRuntimeError) as error:
                logger.warning("the weights were not copied to the host: %s", error)

    def sleep(self, level: int, mode: str) -> SleepReport:
        """In mode "wait", the caller has let the requests finish that could."""
        engine, report, moved = self._engine, self._start_report(), 0
        # What can fail comes first, while nothing is lost yet.
        if level == 1:
            moved = self._copy_to_host(parks=mode != "abort" and KV_CACHE not in self._asleep)
        elif level == 2:
            with engine.team.together("checking the files"):
                self._weights.check_reloadable()
        if mode == "abort":
            engine.abort_all()
        if level == 2 or mode == "abort":
            self._restart_requests()
        engine.is_sleeping, self._tags_awaited = True, {WEIGHTS, KV_CACHE}
        if level:
            self.warn_of_allocator()
            self._free_cache()
            moved += self._refresh_host_copy() if level == 1 else 0
            self._free_weights(drops_host_copy=level == 2)
        return report(moved)

    def wake_up(self, tags: Collection[str]) -> SleepReport:
        return self._wake_up(tags)

    def _wake_up(self, tags: Collection[str]) -> SleepReport:
        report, moved, team = self._start_report(), 0, self._engine.team
        wakes_cache = KV_CACHE in tags and KV_CACHE in self._asleep
        slots = team.from_leader("slots", self._engine.running_slots()) if wakes_cache else []
        try:
            # Also when awake, for a checkpoint that could not be read the last time.
            if WEIGHTS in tags:
                with self._weights.loading() as moved:  # mapping the cache hides behind the copy
                    moved += self._wake_cache(slots) if wakes_cache else 0
            elif wakes_cache:
                with team.together("waking the cache"):
                    moved = self._wake_cache(slots)
        except BaseException as error:
            if wakes_cache:
                self._engine.runner.free()
            self._release()
            if "RESOURCE_EXHAUSTED" in str(error):
                raise self._out_of_memory(error) from error
            raise
        if wakes_cache:
            self._parked = []
        self._asleep.difference_update(tags)
        self._tags_awaited.difference_update(tags)
        if not self._asleep and (SCHEDULING in tags or not self._tags_awaited):
            self._tags_awaited.clear()
            self._engine.is_sleeping = False
        if WEIGHTS in tags and not self.keeps_host_copy:
            self._weights.drop_host_copy()
            release_host_memory()
        return report(moved)

    def update_weights(self, weights: TensorSource | Path, version: str | None) -> str:
        engine, naming = self._engine, self._weights.loader.naming
        is_asleep = WEIGHTS in self._asleep
        with engine.team.together("opening an update"):
            source = open_path(weights, naming) if isinstance(weights, Path) else weights
        self._weights.require_same_files(source)
        try:
            if source.tensors:  # or it held only those of a vision tower, say
                with engine.team.together("checking an update"):
                    self._weights.check_update(source, is_asleep)
                self._restart_requests()
                engine.reset_prefix_cache()
                self._weights.update(source, is_asleep)
        finally:
            if is_asleep:
                self._release()
            if source.is_lasting:
                release_host_memory()
        engine.weight_version = version or str(self._highest_version + 1)
        if engine.weight_version.isdecimal():
            self._highest_version = max(self._highest_version, int(engine.weight_version))
        return engine.weight_version

    def save_checkpoint(self, target: Path, files: SmallFiles) -> None:
        try:
            save_orbax(check_target(target), self._weights.logical_tensors(), files)
        finally:
            self._release_after_reading()
        self._weights.add_saved(self._open_saved(target))

    def step_aside(self) -> bool:
        """Sleeps as deeply as it can without loss, if it is idle and holds the device."""
        if self._engine.scheduler.has_work or self._asleep == {WEIGHTS, KV_CACHE}:
            return False
        try:
            self._weights.check_reloadable(everything=True)
            self.sleep(2, "abort")
        except WeightsMissingError:
            self.sleep(1, "abort")
        return True

    def recover(self) -> None:
        """Drops every request after a failed step, which may have taken the state with it."""
        self._engine.forget_requests()
        self._engine.is_sleeping = True
        self._free_cache()
        self.wake_up([KV_CACHE])

    def close(self) -> None:
        self._free_everything()

    def _free_everything(self) -> None:
        self._engine.forget_requests()
        self._engine.is_sleeping, self._parked = True, []
        self._free_cache()
        self._free_weights(drops_host_copy=True)
        self._engine.compiler.forget()  # last, so that no program is unloaded while it runs
        release_host_memory()

    def warn_of_allocator(self) -> None:
        if self._gpu and not self._gpu.can_release and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "sleep frees GPU memory for this process only. To give it to others too, import "
                "jaxllm before JAX starts, or set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"
            )

    def _copy_to_host(self, parks: bool) -> int:
        engine = self._engine
        parking, cache = engine.programs.parking, engine.scheduler.cache
        batches = engine.team.from_leader(
            "live state", parking.live_batches(cache) if parks else []
        )
        state_bytes = parking.num_bytes(batches) * len(engine.compiler.devices.local)
        with engine.team.together("copying to the host"):
            self._require_host_memory(state_bytes)
            moved = self._weights.copy_to_host() if self._weights.bytes_to_offload() else 0
            parked = parking.park(engine.compiler, engine.runner.state, batches)
        if parks:
            self._parked = parked
        return moved + state_bytes

    def _refresh_host_copy(self) -> int:
        """This needs no new memory, so it can come late, while the driver unmaps the cache."""
        if not self._gpu:
            return self._weights.copy_to_host()
        self._gpu.wait_for_frees()
        return self._weights.copy_to_host(meanwhile=self._gpu.trim)

    def _require_host_memory(self, state_bytes: int) -> None:
        needed = self._weights.bytes_to_offload() + state_bytes
        moves.require_host_memory(needed, "level 1 sleep", ". Level 2 needs none")

    def _wake_cache(self, slots: list[SlotFill]) -> int:
        engine, runner = self._engine, self._engine.runner
        runner.allocate()
        runner.state = engine.programs.parking.unpark(engine.compiler, runner.state, self._parked)
        for fill in slots:
            runner.fill_slot(*fill)
        return moves.local_bytes(array for *_, values in self._parked for array in values)

    def _open_saved(self, folder: Path) -> TensorSource:
        return open_folder(ModelFolder(folder), self._weights.loader.naming)

    def _release_after_reading(self) -> None:
        if self._asleep:
            self._release()
        release_host_memory()

    def _restart_requests(self) -> None:
        self._engine.restart_requests()
        self._parked = []

    def _free_cache(self) -> None:
        self._asleep.add(KV_CACHE)
        self._engine.reset_prefix_cache()  # the index must not outlive the cache
        self._engine.runner.free()

    def _free_weights(self, drops_host_copy: bool) -> None:
        self._asleep.add(WEIGHTS)
        self._weights.unload()
        if drops_host_copy:
            self._weights.drop_host_copy()
        self._release()

    def _release(self) -> None:
        if self._gpu:
            self._gpu.release()
        else:
            release_host_memory()

    def _start_report(self) -> Callable[[int], SleepReport]:
        start, free_before = time.perf_counter(), self._free_bytes()

        def finish(moved_bytes: int) -> SleepReport:
            missing = () if WEIGHTS in self._asleep else tuple(self._weights.absent_names())
            seconds, freed = time.perf_counter() - start, self._free_bytes() - free_before
            return SleepReport(seconds, moved_bytes, freed, self._engine.is_sleeping, missing)

        return finish

    def _free_bytes(self) -> int:
        """Up to a constant."""
        if self._gpu:
            return self._gpu.free_and_total_bytes()[0] * self._gpu.count
        return -resident_bytes()

    def _out_of_memory(self, error: BaseException) -> EngineError:
        shapes = {WEIGHTS: self._weights.loader.layout.shapes}
        shapes[KV_CACHE] = self._engine.programs.state_shapes
        parts = [f"{format_bytes(total_bytes(shapes[tag]))} for {tag}" for tag in self._asleep]
        free = f", and {format_bytes(self._gpu.allocatable_bytes())} is free" if self._gpu else ""
        return EngineError(
            f"the device is out of memory: the engine needs {' and '.join(sorted(parts))}{free}. "
            f"Nothing is lost; free some and try again ({str(error).splitlines()[0]})"
        )
