"""The state machine of sleep and waking. No step may be in flight when it moves."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import jax

from jaxllm._reporting import logger
from jaxllm.engine.build import Parts
from jaxllm.engine.handle import KV_CACHE, SCHEDULING, TAGS, WEIGHTS, SleepMode
from jaxllm.engine.step.runner import SlotFill
from jaxllm.errors import CheckpointError, EngineError, EngineStalledError
from jaxllm.outputs import SleepReport
from jaxllm.runtime.memory import moves
from jaxllm.runtime.memory.host_memory import release_host_memory
from jaxllm.sleep.adapter_copies import AdapterCopies
from jaxllm.sleep.memory import SleepMemory, is_out_of_memory, warning_on_failure
from jaxllm.sleep.parking import Batches, ParkedState, Parking


class Sleeper:
    """Sleep and wake finish or change nothing, and repeating them is harmless."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._team = parts, parts.team
        self._engine, self._weights = parts.engine, parts.weights
        self._parking = Parking(parts.programs, parts.compiler, parts.info.capacity)
        self.memory = SleepMemory(parts.gpu)
        writer = parts.runner.adapters  # its slots are freed and made with the cache
        self.adapter_copies = AdapterCopies(writer.slots, parts.team.size > 1) if writer else None
        self.asleep = {WEIGHTS, KV_CACHE}
        # Even at level 0, waking "weights" alone must leave time for an update.
        self._tags_awaited: set[str] = set()
        self._parked: ParkedState = []
        self.level = 0  # for any thread: above 0 only while weights and cache are both freed
        # A CPU or an integrated GPU would only hold the weights twice.
        self.keeps_host_copy = parts.gpu is not None and not self.memory.is_integrated

    def start(self, makes_host_copy: bool) -> None:
        if self._wake_up(TAGS).missing_weights:
            self.free_everything()
            raise CheckpointError("the checkpoint changed while the engine was starting")
        if makes_host_copy and self.keeps_host_copy:
            try:
                self._require_host_memory(0)
                self._weights.copy_to_host()  # pinning would stall running steps later
            except (EngineError, OSError, jax.errors.JaxRuntimeError) as error:
                logger.warning("the weights were not copied to the host: %s", error)

    def sleep(self, level: int, mode: SleepMode, keeps_updates: bool = False) -> SleepReport:
        """In mode "wait", the caller has let the requests finish that could.

        With `keeps_updates`, level 2 is refused unless files hold every weight.
        """
        report = self._start_report()
        try:
            if level:
                self._parts.background.pause()
            return report(self._sleep(level, mode, keeps_updates))
        finally:
            self._use_device()

    def resume_compiling(self) -> None:
        """XLA tunes on the GPU, so programs compile in the background only while it is held."""
        if not self.asleep:
            self._parts.background.resume()

    def _use_device(self) -> None:
        """For the work on other threads, as far as the engine is awake."""
        self.resume_compiling()
        if self.adapter_copies and WEIGHTS not in self.asleep:
            self.adapter_copies.use_device()

    def _sleep(self, level: int, mode: SleepMode, keeps_updates: bool) -> int:
        """Returns the bytes moved."""
        moved = 0
        dispensable: Collection[int] = self._all_arrays() if level == 2 else ()
        parked: ParkedState | None = None
        batches = self._live_batches() if level == 1 and mode != "abort" else None
        with ExitStack() as preparation:
            preparation.enter_context(self._preparing())
            if level and self.adapter_copies:
                self.adapter_copies.leave_device()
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
        return moved

    def sleep_without_loss(self, level: int) -> SleepReport:
        """Frees the device and keeps every request and weight, at the other level if it must."""
        if self.level:
            return self._start_report()(0)
        if self._weights.has_updates:  # a trainer deletes its old folders, also during a sleep
            level = 1
        refusals = []
        other_level = 2 if level == 1 else 1
        for choice in (level, other_level):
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
        report, moved, team = self._start_report(), 0, self._team
        wakes_cache = KV_CACHE in tags and KV_CACHE in self.asleep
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
                self._parts.runner.free()
            self.memory.release()
            if is_out_of_memory(error):
                raise self.memory.out_of_memory(self._bytes_to_wake(TAGS), error) from error
            raise
        if wakes_cache:
            self._parked = []
        self.asleep.difference_update(tags)
        self.level = self.level if self.asleep == {WEIGHTS, KV_CACHE} else 0
        self._tags_awaited.difference_update(tags)
        if not self.asleep and (SCHEDULING in tags or not self._tags_awaited):
            self._tags_awaited.clear()
            self._engine.is_sleeping = False
        if WEIGHTS in tags and not self.keeps_host_copy:
            self._weights.drop_host_copy()
            release_host_memory()
        if WEIGHTS in tags:
            self._weights.report_draft()
        self._use_device()
        return report(moved)

    def step_aside(self) -> bool:
        """Sleeps as deeply as it can without loss, if it is idle and holds the device."""
        if self._engine.scheduler.has_work or self.level:
            return False
        self.sleep_without_loss(2)
        return True

    def recover(self) -> None:
        """Drops every request after a failed step, which may have taken the state with it."""
        self._engine.forget_requests()
        self._engine.is_sleeping = True
        self._free_cache()
        self.wake_up([KV_CACHE])

    def restart_requests(self) -> None:
        self._engine.restart_requests()
        self._parked = []

    def clear_cache(self) -> None:
        self.restart_requests()
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        self.free_everything()

    def free_everything(self) -> None:
        self._parts.background.close()
        self._engine.forget_requests()
        self._engine.is_sleeping, self._parked = True, []
        self._free_cache()
        self._free_weights(self._all_arrays(), drops_host_copy=True)
        self._weights.forget_files()
        self._parts.compiler.forget()  # last, so that no program is unloaded while it runs
        release_host_memory()

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """For all that can fail in a sleep, while nothing is lost yet."""
        try:
            with self._team.together("preparing to sleep"):
                yield
        except BaseException:
            if WEIGHTS not in self.asleep and not self.keeps_host_copy:
                self._weights.drop_host_copy()
            raise

    def _live_batches(self) -> Batches | None:
        """None if there is no cache to take them from, or no room for them."""
        if KV_CACHE in self.asleep:
            return None
        live = self._parking.live_batches(self._engine.scheduler.cache)
        batches = self._team.from_leader("live state", live)
        # There the cache has taken most of the memory that the copy would need.
        if self.memory.is_integrated:
            has_room = self.memory.has_room_for(self._parking.num_bytes(batches))
            return batches if all(self._team.gather("room", has_room)) else None
        return batches

    def _park(self, batches: Batches | None) -> tuple[ParkedState | None, int]:
        num_bytes = self._parking.num_bytes(batches or [])
        if not self.memory.is_integrated:
            self._require_host_memory(num_bytes)
        if batches is None:
            return None, 0
        return self._parking.park(self._parts.runner.state.layers, batches), num_bytes

    def _copy_to_host(self, meanwhile: Callable[[], None]) -> int:
        """The driver unmaps the cache while the last transfers are under way."""
        has_stopped = False

        def stop_and_trim() -> None:
            nonlocal has_stopped
            meanwhile()
            has_stopped = True
            if self._parts.gpu:
                self.memory.release()

        try:
            return self._weights.copy_to_host(stop_and_trim)
        except Exception:
            if not has_stopped:
                raise
        with warning_on_failure("some weights stay on the device, since their copy failed twice"):
            return self._weights.copy_to_host()
        return 0

    def _stop(self, level: int, mode: SleepMode, parked: ParkedState | None) -> None:
        engine = self._engine
        if mode == "abort":
            engine.abort_all()
        loses_state = level == 2 or (level == 1 and KV_CACHE not in self.asleep)
        if parked is not None:
            self._parked = parked
        elif mode == "abort" or loses_state:
            self.restart_requests()
        engine.is_sleeping, self._tags_awaited = True, {WEIGHTS, KV_CACHE}
        if level:
            self._free_cache()

    def _require_host_memory(self, state_bytes: int) -> None:
        needed = self._weights.bytes_to_offload() + state_bytes
        moves.require_host_memory(needed, "level 1 sleep", ". Level 2 needs none")

    def _wake_cache(self, slots: list[SlotFill]) -> int:
        runner = self._parts.runner
        runner.allocate()
        runner.state.layers = self._parking.unpark(runner.state.layers, self._parked)
        for fill in slots:
            runner.fill_slot(SlotFill(*fill))  # from another host it comes as a list
        return moves.local_bytes(array for batch in self._parked for array in batch.values)

    def _free_cache(self) -> None:
        self.asleep.add(KV_CACHE)
        self._engine.reset_prefix_cache()  # the index must not outlive the cache
        with warning_on_failure("the cache was not freed"):
            self._parts.runner.free()

    def _free_weights(self, dispensable: Collection[int], drops_host_copy: bool) -> None:
        self.asleep.add(WEIGHTS)
        with warning_on_failure("some weights were not freed"):
            self._weights.unload(dispensable)
            if drops_host_copy:
                self._weights.drop_host_copy()
        self.memory.release()

    def _all_arrays(self) -> range:
        return range(len(self._weights.on_device))

    def _bytes_to_wake(self, tags: Collection[str]) -> dict[str, int]:
        """On one device."""
        sizes = {WEIGHTS: self._weights.bytes_to_load(), KV_CACHE: self._parts.info.cache_bytes}
        if writer := self._parts.runner.adapters:
            sizes[KV_CACHE] += writer.slots.layout.num_bytes
        return {tag: sizes[tag] for tag in self.asleep.intersection(tags)}

    def _start_report(self) -> Callable[[int], SleepReport]:
        measure = self.memory.start_measuring()

        def finish(moved_bytes: int) -> SleepReport:
            missing = () if WEIGHTS in self.asleep else tuple(self._weights.absent_names())
            seconds, freed = measure()
            return SleepReport(seconds, moved_bytes, freed, self._engine.is_sleeping, missing)

        return finish
