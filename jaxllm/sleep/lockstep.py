"""Keeps several hosts' engines in one state: process 0 gives orders, and the others follow them.

Each host has its own `Sleeper`. They vote wherever one could fail, and so undo a change together.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.core import Engine
from jaxllm.engine.loop import exit_now
from jaxllm.errors import CheckpointError, EngineStalledError
from jaxllm.files.saving import SmallFiles
from jaxllm.files.source import ALL_ROWS, StoredTensor, TensorSource, array_tensor
from jaxllm.outputs import SleepReport
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.sleep.sleeper import Sleeper


class _InLockstep(Sleeper):
    @contextmanager
    def _change(self, name: str, *arguments: Any) -> Iterator[None]:
        team = self._engine.team
        team.tell(name, *arguments)
        try:
            yield
        finally:
            state = {
                "the engine": f"{sorted(self._asleep)} asleep at {self._engine.weight_version}"
            }
            if difference := team.differences("the end of a change", state):
                team.fail(f"the processes have come apart in {name}: {difference}")
            team.check()

    def sleep(self, level: int, mode: str, keeps_updates: bool = False) -> SleepReport:
        with self._change("sleep", level, mode, keeps_updates):
            return super().sleep(level, mode, keeps_updates)

    def wake_up(self, tags: Collection[str]) -> SleepReport:
        with self._change("wake_up", sorted(tags)):
            return super().wake_up(tags)

    def update_weights(self, weights: TensorSource | Path, version: str | None) -> str:
        origin = str(weights) if isinstance(weights, Path) else len(weights.tensors)
        with self._change("update_weights", origin, version):
            return super().update_weights(weights, version)


class Leader(_InLockstep):
    def update_weights(self, weights: TensorSource | Path, version: str | None) -> str:
        tensors = {} if isinstance(weights, Path) else weights.tensors
        for index, (name, tensor) in enumerate(tensors.items()):
            self._engine.team.tell("tensor", index, name, np.asarray(tensor.read(ALL_ROWS)))
        return super().update_weights(weights, version)

    def save_checkpoint(self, target: Path, files: SmallFiles) -> None:
        fingerprint = None
        try:
            super().save_checkpoint(target, files)
            fingerprint = self._open_saved(target).fingerprint()
        finally:
            self._engine.team.tell("saved", str(target), fingerprint)

    def step_aside(self) -> bool:
        return False

    def recover(self) -> None:
        """The others may have gone further into the step, and would wait in it for ever."""
        self._engine.team.fail("a step failed in process 0")

    def close(self) -> None:
        team = self._engine.team
        team.expect_end()
        with suppress(EngineStalledError):
            team.tell("close")
        super().close()
        team.close()


class Follower(_InLockstep):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._received: list[StoredTensor] = []
        engine.team.answer_with(compile=self._compile, read_parts=self._read_parts)

    def follow(self) -> NoReturn:
        """Until process 0 closes its engine. Then this process ends."""
        team = self._engine.team
        team.on_failure = self._give_up  # this thread may be inside a collective
        logger.info("following process 0")
        try:
            with default_jax_settings():
                while (order := team.next_order())[0] != "close":
                    self._obey(*order)
        except Exception as error:
            if not team.failure:
                logger.exception("a step failed")
            team.fail(f"a step failed in process {team.rank}: {error}")
            self._give_up()
        team.expect_end()
        self.close()
        jax.distributed.shutdown()  # while process 0 still runs JAX's coordinator
        team.close()
        raise SystemExit(0)

    def _obey(self, name: str, arguments: list[Any]) -> None:
        if name in ("fill_slot", "forward", "sample"):
            getattr(self._engine.runner, name)(*arguments)
            return
        orders: dict[str, Any] = {"sleep": self.sleep, "wake_up": self.wake_up}
        orders |= {"tensor": self._receive, "update_weights": self._update, "saved": self._saved}
        try:
            orders[name](*arguments)
        except EngineStalledError:
            raise
        except Exception as error:  # process 0 has heard of it, and tells its caller
            logger.warning("%s failed: %s", name, error)

    def _receive(self, index: int, name: str, values: np.ndarray) -> None:
        self._received[index:] = [array_tensor(name, values, "the update")]

    def _update(self, origin: str | int, version: str | None) -> None:
        """`origin` is a path, or the number of tensors that came."""
        tensors, self._received, naming = self._received, [], self._weights.loader.naming
        weights = (
            Path(origin) if isinstance(origin, str) else TensorSource(tensors[:origin], naming)
        )
        self.update_weights(weights, version)

    def _saved(self, path: str, fingerprint: str | None) -> None:
        """Level 2 can reload from it only if this host sees the same files."""
        self._release_after_reading()
        with suppress(CheckpointError, OSError):
            if (
                Path(path).is_dir()
                and (saved := self._open_saved(Path(path))).fingerprint() == fingerprint
            ):
                self._weights.add_saved(saved)

    def _compile(self, keys: list[list[Any]]) -> None:
        self._engine.compiler.compile([(name, bucket) for name, bucket in keys])

    def _read_parts(self, name: str) -> list[np.ndarray]:
        with default_jax_settings():
            return self._weights.read_parts(name)

    def _give_up(self) -> NoReturn:
        logger.error("%s, so this process ends", self._engine.team.failure)
        exit_now(1)
