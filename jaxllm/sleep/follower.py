"""The loop of every host but the first: it runs the steps and changes that process 0 orders."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.build import Parts
from jaxllm.engine.step.adapters import AdapterFill
from jaxllm.engine.step.encoders import Encode
from jaxllm.engine.step.runner import Forward, Sample, SlotFill
from jaxllm.errors import EngineStalledError
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import StoredTensor, array_tensor
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.threads import exit_now
from jaxllm.sleep.sleeper import Sleeper
from jaxllm.sleep.updater import WeightUpdater


class FollowerLoop:
    def __init__(self, parts: Parts, sleeper: Sleeper, updater: WeightUpdater) -> None:
        self._parts, self._sleeper, self._updater, runner = parts, sleeper, updater, parts.runner
        self._received: list[StoredTensor] = []
        self._steps: dict[str, Callable[..., Any]] = {
            SlotFill.__name__: lambda *fields: runner.fill_slot(SlotFill(*fields)),
            AdapterFill.__name__: lambda *fields: runner.fill_adapter(AdapterFill(*fields)),
            Encode.__name__: lambda *fields: runner.encode(Encode(*fields)),
            Forward.__name__: lambda *fields: runner.forward(Forward(*fields)),
            Sample.__name__: lambda *fields: runner.sample(Sample(*fields)),
        }
        self._changes: dict[str, Callable[..., Any]] = {
            "sleep": sleeper.sleep,
            "wake_up": sleeper.wake_up,
            "clear_cache": sleeper.clear_cache,
            "tensor": self._receive,
            "update_weights": self._update,
            "saved": self._saved,
        }
        parts.team.answer_with(compile=self._compile, read_parts=self._read_parts)

    def run(self) -> NoReturn:
        """Until process 0 closes its engine. Then this process ends."""
        team = self._parts.team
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
        self._sleeper.free_everything()
        jax.distributed.shutdown()  # while process 0 still runs JAX's coordinator
        team.close()
        raise SystemExit(0)

    def _obey(self, name: str, arguments: list[Any]) -> None:
        if name in self._steps:
            self._steps[name](*arguments)
            return
        try:
            self._changes[name](*arguments)
        except EngineStalledError:
            raise
        except Exception as error:  # process 0 has heard of it, and tells its caller
            logger.warning("%s failed: %s", name, error)

    def _receive(self, index: int, name: str, values: np.ndarray) -> None:
        self._received[index:] = [array_tensor(name, values, "the update")]

    def _update(self, origin: str | int, version: str | None, keeps_state: bool) -> None:
        """`origin` is a path, or the number of tensors that came."""
        tensors, self._received, naming = self._received, [], self._parts.weights.loader.naming
        weights = (
            Path(origin) if isinstance(origin, str) else TensorSource(tensors[:origin], naming)
        )
        self._parts.engine.keeps_state = keeps_state
        self._updater.update_weights(weights, version)

    def _saved(self, path: str, fingerprint: str | None) -> None:
        self._updater.release_after_reading()
        self._updater.adopt_saved(Path(path), fingerprint)

    def _compile(self, keys: list[list[Any]]) -> None:
        self._parts.compiler.compile([(name, bucket) for name, bucket in keys])

    def _read_parts(self, name: str) -> list[np.ndarray]:
        with default_jax_settings():
            return self._parts.weights.read_parts(name)

    def _give_up(self) -> NoReturn:
        logger.error("%s, so this process ends", self._parts.team.failure)
        exit_now(1)
