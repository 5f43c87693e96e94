"""Keeps several hosts' engines in one state: process 0 gives orders, and the others follow them.

Each host has its own sleeper and updater. They vote wherever one could fail, and so undo a change
together.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.engine.handle import SleepMode
from jaxllm.errors import EngineStalledError
from jaxllm.files.export.saving import SmallFiles
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import ALL_ROWS
from jaxllm.outputs import SleepReport
from jaxllm.sleep.sleeper import Sleeper
from jaxllm.sleep.updater import WeightUpdater


class LockstepSleeper(Sleeper):
    @contextmanager
    def on_every_host(self, name: str, *arguments: Any) -> Iterator[None]:
        team = self._team
        team.tell(name, *arguments)
        try:
            yield
        finally:
            state = {"the engine": f"{sorted(self.asleep)} asleep at {self._engine.weight_version}"}
            if difference := team.differences("the end of a change", state):
                team.fail(f"the processes have come apart in {name}: {difference}")
            team.check()

    def sleep(self, level: int, mode: SleepMode, keeps_updates: bool = False) -> SleepReport:
        with self.on_every_host("sleep", level, mode, keeps_updates):
            return super().sleep(level, mode, keeps_updates)

    def wake_up(self, tags: Collection[str]) -> SleepReport:
        with self.on_every_host("wake_up", sorted(tags)):
            return super().wake_up(tags)

    def clear_cache(self) -> None:
        with self.on_every_host("clear_cache"):
            super().clear_cache()

    def step_aside(self) -> bool:
        return False

    def recover(self) -> None:
        """The others may have gone further into the step, and would wait in it for ever."""
        self._team.fail("a step failed in process 0")

    def close(self) -> None:
        self._team.expect_end()
        with suppress(EngineStalledError):
            self._team.tell("close")
        self.free_everything()
        self._team.close()


class LockstepUpdater(WeightUpdater):
    _sleeper: LockstepSleeper

    def update_weights(self, weights: TensorSource | Path, version: str | None) -> str:
        if self._team.leads_others and not isinstance(weights, Path):
            for index, (name, tensor) in enumerate(weights.tensors.items()):
                self._team.tell("tensor", index, name, np.asarray(tensor.read(ALL_ROWS)))
        origin = str(weights) if isinstance(weights, Path) else len(weights.tensors)
        keeps_state = self._engine.keeps_state
        with self._sleeper.on_every_host("update_weights", origin, version, keeps_state):
            return super().update_weights(weights, version)

    def save_checkpoint(self, target: Path, files: SmallFiles) -> None:
        fingerprint = None
        try:
            super().save_checkpoint(target, files)
            fingerprint = self.open_saved(target).fingerprint()
        finally:
            self._team.tell("saved", str(target), fingerprint)
