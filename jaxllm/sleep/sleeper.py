"""The state machine of sleep, waking and weight updates. No step may be in flight when it moves."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax

from jaxllm._reporting import logger
from jaxllm.engine.core import Engine
from jaxllm.engine.step.runner import SlotFill
from jaxllm.errors import CheckpointError, EngineError, EngineStalledError
from jaxllm.files.checkpoint import open_folder
from jaxllm.files.folder import ModelFolder
from jaxllm.files.saving import SmallFiles, check_target, save_orbax
from jaxllm.files.source import TensorSource
from jaxllm.outputs import SleepReport
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.memory import moves
from jaxllm.runtime.memory.host_memory import release_host_memory
from jaxllm.sleep.memory import SleepMemory, warning_on_failure
from jaxllm.sleep.parking import Batches, ParkedState
from jaxllm.weights.update_paths import open_path

MODES = ("abort", "wait", "keep")
TAGS = WEIGHTS, KV_CACHE, SCHEDULING = "weights", "kv_cache", "scheduling"


class Sleeper:
    """Sleep and wake finish or change nothing, and repeating them is harmless."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._weights = engine, engine.weights
        self.memory = SleepMemory(engine.gpu)
        self._asleep = {WEIGHTS, KV_CACHE}
        # Even at level 0, waking "weights" alone must leave time for an update.
        self._tags_awaited: set[str] = set()
        self._parked: ParkedState = []
        self._highest_version = 0
        self.level = 0  # for any thread: above 0 only while weights and cache are both freed
        # A CPU or an integrated GPU would only hold the weights twice.
        self.keeps_host_copy = engine.gpu is not None and not self.memory.is_integrated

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

    def sleep(self, level: int, mode: str, keeps_updates: bool = False) -> SleepReport:
        """In mode "wait", the caller has let the requests finish that could.

        With `keeps_updates`, level 2 is refused unless files hold every weight.
        """
        report, moved = self._start_report(), 0
        dispensable: Collection[int] = self._all_arrays() if level == 2 else ()
        parked: ParkedState | None = None
        batches = self._live_batches() if level == 1 and mode != "abort" else None
        with ExitStack() as preparation:
            preparation.enter_context(self._preparing())
            if level == 1:
                parked, moved = self._park(batches)
            elif level == 2:
                self._weights.check_reloadable(keeps_updates)

            def stop() -> None:
                preparation.close()  # the hosts' vote, after which there is no way back
                self._stop(level, mode, parked)

            if level == 1 and not self.memory.is_integrated:
                moved += self._copy_to_host(meanwhile=stop)
            else:
                if level == 1:
                    dispensable = self._weights.arrays_in_files(keeps_updates)
                stop()
        if level:
            self._free_weights(dispensable, drops_host_copy=level == 2)
            self.level = max(self.level, level)
            self.memory.explain(level)
        return report(moved)

    def sleep_unasked(self, level: int) -> SleepReport:
        """Frees the device and keeps every request and weight, at the other level if it must."""
        if self.level:
            return self._start_report()(0)
        if self._weights.has_updates:  # a trainer deletes its old folders, also during a sleep
            level = 1
        refusals = []
        for choice in (level, 3 - level):
            try:
                return self.sleep(choice, "keep", True)
            except EngineStalledError:
                raise
            except Exception as error:
                logger.warning("sleep at level %d failed: %s", choice, error)
                refusals.append(f"at level {choice} ({error})")
        raise EngineError(f"sleep failed {' and '.join(refusals)}")

    def can_restore_weights(self) -> bool:
        """Whether a wake would leave none missing."""
        return not self._weights.lost_units()

    def wake_up(self, tags: Collection[str]) -> SleepReport:
        return self._wake_up(tags)

    def _wake_up(self, tags: Collection[str]) -> SleepReport:
        report, moved, team = self._start_report(), 0, self._engine.team
        wakes_cache = KV_CACHE in tags and KV_CACHE in self._asleep
        slots = team.from_leader("slots", self._engine.running_slots()) if wakes_cache else []
        try:
            if self.memory.is_integrated:
                with team.together("looking for memory"):
                    self.memory.require_shared(self._bytes_to_wake(tags))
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
            self.memory.release()
            if "RESOURCE_EXHAUSTED" in str(error):
                raise self.memory.out_of_memory(self._bytes_to_wake(TAGS), error) from error
            raise
        if wakes_cache:
            self._parked = []
        self._asleep.difference_update(tags)
        self.level = self.level if self._asleep == {WEIGHTS, KV_CACHE} else 0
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
        uses_host = is_asleep and not self.memory.is_integrated
        with engine.team.together("opening an update"):
            source = open_path(weights, naming) if isinstance(weights, Path) else weights
        self._weights.require_same_files(source)
        try:
            if source.tensors:  # or it held only those of a vision tower, say
                with engine.team.together("checking an update"):
                    self._weights.check_update(source, uses_host)
                self._restart_requests()
                engine.reset_prefix_cache()
                self._weights.update(source, uses_host)
        finally:
            if is_asleep:
                self.memory.release()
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
        if self._engine.scheduler.has_work or self.level:
            return False
        self.sleep_unasked(2)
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
        self._free_weights(self._all_arrays(), drops_host_copy=True)
        self._weights.forget_files()
        self._engine.compiler.forget()  # last, so that no program is unloaded while it runs
        release_host_memory()

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """For all that can fail in a sleep, while nothing is lost yet."""
        try:
            with self._engine.team.together("preparing to sleep"):
                yield
        except BaseException:
            if WEIGHTS not in self._asleep and not self.keeps_host_copy:
                self._weights.drop_host_copy()
            raise

    def _live_batches(self) -> Batches | None:
        """None if there is no cache to take them from, or no room for them."""
        if KV_CACHE in self._asleep:
            return None
        engine = self._engine
        live = engine.programs.parking.live_batches(engine.scheduler.cache)
        batches = engine.team.from_leader("live state", live)
        # There the cache has taken most of the memory that the copy would need.
        if self.memory.is_integrated:
            has_room = self.memory.has_room_for(self._parked_bytes(batches))
            return batches if all(engine.team.gather("room", has_room)) else None
        return batches

    def _parked_bytes(self, batches: Batches) -> int:
        engine = self._engine
        return engine.programs.parking.num_bytes(batches) * len(engine.compiler.devices.local)

    def _park(self, batches: Batches | None) -> tuple[ParkedState | None, int]:
        engine, num_bytes = self._engine, self._parked_bytes(batches or [])
        if not self.memory.is_integrated:
            self._require_host_memory(num_bytes)
        if batches is None:
            return None, 0
        parked = engine.programs.parking.park(engine.compiler, engine.runner.state, batches)
        return parked, num_bytes

    def _copy_to_host(self, meanwhile: Callable[[], None]) -> int:
        """The driver unmaps the cache while the last transfers are under way."""
        has_stopped = False

        def stop_and_trim() -> None:
            nonlocal has_stopped
            meanwhile()
            has_stopped = True
            if self._engine.gpu:
                self.memory.release()

        try:
            return self._weights.copy_to_host(stop_and_trim)
        except Exception:
            if not has_stopped:
                raise
        with warning_on_failure("some weights stay on the device, since their copy failed twice"):
            return self._weights.copy_to_host()
        return 0

    def _stop(self, level: int, mode: str, parked: ParkedState | None) -> None:
        engine = self._engine
        if mode == "abort":
            engine.abort_all()
        loses_state = level == 2 or (level == 1 and KV_CACHE not in self._asleep)
        if parked is not None:
            self._parked = parked
        elif mode == "abort" or loses_state:
            self._restart_requests()
        engine.is_sleeping, self._tags_awaited = True, {WEIGHTS, KV_CACHE}
        if level:
            self._free_cache()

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
            self.memory.release()
        release_host_memory()

    def _restart_requests(self) -> None:
        self._engine.restart_requests()
        self._parked = []

    def _free_cache(self) -> None:
        self._asleep.add(KV_CACHE)
        self._engine.reset_prefix_cache()  # the index must not outlive the cache
        with warning_on_failure("the cache was not freed"):
            self._engine.runner.free()

    def _free_weights(self, dispensable: Collection[int], drops_host_copy: bool) -> None:
        self._asleep.add(WEIGHTS)
        with warning_on_failure("some weights were not freed"):
            self._weights.unload(dispensable)
            if drops_host_copy:
                self._weights.drop_host_copy()
        self.memory.release()

    def _all_arrays(self) -> range:
        return range(len(self._weights.on_device))

    def _bytes_to_wake(self, tags: Collection[str]) -> dict[str, int]:
        """On one device."""
        cache_bytes = total_bytes(self._engine.programs.state_shapes)
        sizes = {WEIGHTS: self._weights.bytes_to_load(), KV_CACHE: cache_bytes}
        return {tag: sizes[tag] for tag in self._asleep.intersection(tags)}

    def _start_report(self) -> Callable[[int], SleepReport]:
        measure = self.memory.start_measuring()

        def finish(moved_bytes: int) -> SleepReport:
            missing = () if WEIGHTS in self._asleep else tuple(self._weights.absent_names())
            seconds, freed = measure()
            return SleepReport(seconds, moved_bytes, freed, self._engine.is_sleeping, missing)

        return finish
