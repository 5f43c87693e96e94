"""How long a model that has just woken may work before it must make way."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxllm.engine.handle import EngineHandle

_WORK_PER_COST = 2  # so that switching takes at most a third of a busy device's time


@dataclass
class TimeSlice:
    """It is fair once the model has worked for longer than its sleep and wake cost."""

    began: float = field(default_factory=time.monotonic)
    _sleep_s: float = 0.0
    _wake_s: float = 0.0
    _catching_up_s: float = 0.0
    _num_tokens_before: float = -1
    _reached: dict[Hashable, int] = field(default_factory=dict)  # before the sleep

    def end(self, engine: EngineHandle, sleep_s: float, reached: dict[Hashable, int]) -> None:
        self._sleep_s, self._reached = sleep_s, reached
        self._num_tokens_before = _num_tokens(engine)

    def begin(self, wake_s: float) -> None:
        self.began, self._wake_s, self._catching_up_s = time.monotonic(), wake_s, 0.0

    def has_been_fair(self, engine: EngineHandle) -> bool:
        """Computing a dropped state again is cost too, or a long prompt might never be finished."""
        elapsed_s = time.monotonic() - self.began
        if _num_tokens(engine) == self._num_tokens_before:
            return False
        if any(count < self._reached.get(x, 0) for x, count in engine.progress().items()):
            self._catching_up_s = elapsed_s
            return False
        self._reached = {}  # a later preemption is no cost of the switch
        cost_s = self._sleep_s + self._wake_s + self._catching_up_s
        return elapsed_s - self._catching_up_s >= _WORK_PER_COST * cost_s


def _num_tokens(engine: EngineHandle) -> float:
    return engine.snapshot().stats.histograms["iteration_tokens_total"].total
