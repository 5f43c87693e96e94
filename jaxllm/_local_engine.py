"""An engine in this process: starts it, and passes a handle's calls to its thread."""

import gc
import os
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.engine.build import build_parts
from jaxllm.engine.handle import (
    EngineHandle,
    EngineSnapshot,
    SleepMode,
    check_pause,
    check_sleep,
    check_tags,
    check_version,
)
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.model_files import ModelFiles
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.adapter_library import AdapterLibrary
from jaxllm.engine.requests.request import LoadedAdapter, Request, Sink
from jaxllm.errors import JaxLLMError, as_jaxllm_error
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.export.saving import check_target
from jaxllm.files.storage.safetensors_files import write_tensors
from jaxllm.outputs import SleepReport
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.hosts.joining import abandon_start, join
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.threads import result_or_withdraw
from jaxllm.sleep import notebook
from jaxllm.sleep.adapter_copies import needs_gathering
from jaxllm.sleep.follower import FollowerLoop
from jaxllm.sleep.lockstep import LockstepSleeper, LockstepUpdater
from jaxllm.sleep.sleeper import Sleeper
from jaxllm.sleep.updater import WeightUpdater
from jaxllm.weights.updates import prepare_update


def start_engine(
    model: str | os.PathLike[str],
    options: EngineOptions | Mapping[str, Any],
    warms_up: bool | None = False,
    in_background: bool = False,
) -> EngineHandle:
    """On every host but the first, it does not return.

    With `warms_up`, where None means on a GPU, no request will wait for a program. With
    `in_background` too, an engine on one host starts with a few buckets, and adds the others.
    """
    if not isinstance(options, EngineOptions):
        options = EngineOptions.from_keywords(options)
    team = Team()
    if options.nnodes > 1:
        address = options.master_addr, options.master_port
        team = join(*address, options.node_rank, options.nnodes, options.step_timeout)
    try:
        with FewerCollections():
            engine = LocalEngine(model, options, team, warms_up, in_background and team.size == 1)
    except (Exception, KeyboardInterrupt) as error:
        abandon_start(team, error)
        raise
    notebook.note_cell(engine)
    return engine


class LocalEngine(EngineHandle):
    def __init__(
        self,
        model: str | os.PathLike[str],
        options: EngineOptions,
        team: Team,
        warms_up: bool | None,
        in_background: bool,
    ) -> None:
        devices = options.choose_devices()
        warms_up = devices.local[0].platform == "gpu" if warms_up is None else warms_up
        files = ModelFiles(model, options, devices, team)
        notebook.make_way()
        if devices.local[0].platform == "gpu":
            gc.collect()  # an engine that was dropped may be part of a cycle
        try:
            with default_jax_settings():
                parts = build_parts(files, options, devices, team)
                sleeper = (LockstepSleeper if team.size > 1 else Sleeper)(parts)
                updater = (LockstepUpdater if team.size > 1 else WeightUpdater)(parts, sleeper)
                follower = FollowerLoop(parts, sleeper, updater) if team.rank else None
                if options.enable_sleep_mode:
                    sleeper.memory.warn_of_allocator()
                with parts.background.covering() if warms_up and in_background else nullcontext():
                    sleeper.start(
                        makes_host_copy=options.enable_sleep_mode and options.sleep_level == 1
                    )
                    if warms_up and parts.inputs.grammars and not follower:
                        parts.inputs.grammars.warm_up()
        except jax.errors.JaxRuntimeError as error:
            raise as_jaxllm_error("start-up", error) from error
        if follower:
            follower.run()
        self.info, self.inputs, self._small_files = parts.info, parts.inputs, files.small_files
        self._parts, self._sleeper, self._updater = parts, sleeper, updater
        self._loop = EngineLoop(parts, sleeper, options.step_timeout)
        self.adapters = AdapterLibrary(parts.weights.loader.naming, options, self._keep_adapter)
        self.background_warm_up = parts.background.done
        try:
            if self.background_warm_up:
                self._loop.call("warm-up", sleeper.resume_compiling).result()
            elif warms_up:
                self.warm_up()
        except BaseException:
            self.close()
            raise

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]:
        return self._loop.add(requests, sink)

    def abort(self, request_ids: list[int]) -> Future[None]:
        return self._loop.call("abort", partial(self._parts.engine.abort, request_ids))

    def fail_requests(self, error: JaxLLMError) -> Future[None]:
        return self._loop.fail_requests(error)

    def reset_prefix_cache(self) -> Future[None]:
        return self._loop.call("reset_prefix_cache", self._parts.engine.reset_prefix_cache)

    def clear_cache(self) -> Future[None]:
        return self._loop.change("reset_prefix_cache", self._sleeper.clear_cache)

    def pause(self, mode: str, clears_cache: bool) -> Future[None]:
        mode, clears_cache = check_pause(mode, clears_cache)

        def run(mode: SleepMode) -> None:
            self._parts.engine.pause(mode == "abort", keeps_state=not clears_cache)
            if clears_cache:
                self._sleeper.clear_cache()

        return self._loop.stop("pause", run, mode)

    def resume(self) -> Future[None]:
        return self._loop.change("resume", self._parts.engine.resume)

    def sleep(self, level: int | None, mode: str) -> Future[SleepReport]:
        level, mode = check_sleep(level, mode, self.info.sleep_level)
        return self._loop.stop("sleep", partial(self._sleeper.sleep, level), mode)

    def sleep_without_loss(self) -> Future[SleepReport]:
        return self._loop.change(
            "sleep", partial(self._sleeper.sleep_without_loss, self.info.sleep_level)
        )

    def step_aside(self) -> Future[bool]:
        return self._loop.change("sleep", self._sleeper.step_aside)

    def wake_up(self, tags: str | Iterable[str] | None) -> Future[SleepReport]:
        return self._loop.change("wake_up", partial(self._sleeper.wake_up, check_tags(tags)))

    def can_restore_weights(self) -> Future[bool]:
        return self._loop.change("looking for weights", self._sleeper.can_restore_weights)

    def update_weights(self, weights: Any, version: str | int | None) -> Future[str]:
        self._loop.check_open()
        version = check_version(version)
        checked = prepare_update(weights, self._parts.weights.loader.naming)
        update = partial(self._updater.update_weights, checked, version)
        # Or it would read arrays that a caller who gave up has gone on to change.
        return self._loop.change("update_weights", update, can_withdraw=True)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> Future[None]:
        save = partial(self._updater.save_checkpoint, check_target(path), self._small_files)
        return self._loop.change("save_checkpoint", save)

    def write_safetensors(self, folder: Path) -> Future[None]:
        weights = self._parts.weights
        return self._loop.change("saving", lambda: write_tensors(folder, weights.logical_tensors()))

    def read_taps(self) -> Future[dict[str, np.ndarray]]:
        return self._loop.call("reading taps", self._parts.runner.read_taps)

    def snapshot(self) -> EngineSnapshot:
        engine, loop = self._parts.engine, self._loop
        running_adapters, waiting_adapters = engine.adapter_names()
        return EngineSnapshot(
            loop.health,
            engine.is_sleeping,
            self._sleeper.level,
            engine.weight_version,
            self._parts.weights.is_complete,
            loop.has_requests,
            *engine.scheduler.load(),
            engine.stats,
            is_paused=engine.is_paused,
            running_adapters=running_adapters,
            waiting_adapters=waiting_adapters,
        )

    def progress(self) -> dict[Hashable, int]:
        return {x: x.num_computed for x in self._parts.engine.scheduler.running}

    def warm_up(self, programs: Iterable[tuple[str, int]] | None = None) -> None:
        self._loop.check_open()
        try:
            self._parts.compiler.compile(programs)
            if programs is None:
                self._parts.weights.loader.warm_up()
        except jax.errors.JaxRuntimeError as error:
            raise as_jaxllm_error("warm-up", error) from error
        if self.inputs.grammars:
            self.inputs.grammars.warm_up()

    def close(self) -> None:
        self.adapters.close()
        self._loop.close()

    def _keep_adapter(self, adapter: Adapter) -> LoadedAdapter:
        assert self._sleeper.adapter_copies is not None
        keep = partial(self._sleeper.adapter_copies.keep, adapter)
        if self.info.num_devices == 1 or not needs_gathering(adapter):
            return keep()
        # The collectives that gather it must not cross those of a step.
        return result_or_withdraw(self._loop.change("loading an adapter", keep, can_withdraw=True))
