"""Lets many streams take turns, each sending several tokens at once.

Sending an update holds the GIL, which the next step needs in order to start on time.
"""

import math
from itertools import islice

from jaxllm.engine.requests.completion import Completion

_MIN_TURNS_IN_STEP = 8
_ROUND_S = 0.1


class Pacer:
    def __init__(self) -> None:
        self._waiting: dict[Completion, None] = {}  # the longest first
        self._last_step = 0.0

    def hold(self, completion: Completion) -> None:
        self._waiting[completion] = None

    def forget(self, completion: Completion) -> None:
        self._waiting.pop(completion, None)

    def take_due(self, now: float) -> list[Completion]:
        """Call it once a step."""
        share, self._last_step = min(1, (now - self._last_step) / _ROUND_S), now
        count = max(_MIN_TURNS_IN_STEP, math.ceil(share * len(self._waiting)))
        due = list(islice(self._waiting, count))
        for completion in due:
            del self._waiting[completion]
        return due

    def take_all(self) -> list[Completion]:
        due, self._waiting = list(self._waiting), {}
        return due
