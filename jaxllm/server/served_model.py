"""One served model: what its operator wants of it, and which requests wait for it.

Whether it is asleep is read from its engine and never copied, so the two cannot disagree.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxllm.engine.handle import EngineHandle
from jaxllm.engine.requests.delivery import AsyncSubmitter
from jaxllm.errors import EngineSleepingError
from jaxllm.outputs import SleepReport
from jaxllm.sampling_params import SamplingParams
from jaxllm.server.adapters import ServedAdapter
from jaxllm.server.settings import ModelSettings
from jaxllm.server.time_slice import TimeSlice


@dataclass(eq=False)
class Model:
    """An operator's sleeps and wakes are numbered as they come, and the last to succeed wins."""

    names: Sequence[str]  # replies carry the first
    engine: EngineHandle
    settings: ModelSettings = field(default_factory=ModelSettings)
    adapters: dict[str, ServedAdapter] = field(default_factory=dict)
    samples_by_adapter: Counter[str] = field(default_factory=Counter)  # as `num_samples` counts
    last_used: float = field(default_factory=time.monotonic)
    num_samples: int = 0  # of requests that have not ended
    num_rejected: int = 0
    # Requests that wait for a wake, and those let in. Each event is set once its own is inside.
    queued: dict[asyncio.Event, asyncio.Future[None]] = field(default_factory=dict)
    entering: set[asyncio.Event] = field(default_factory=set)

    waking: asyncio.Task[None] | None = None  # for its requests
    time_slice: TimeSlice = field(default_factory=TimeSlice)
    is_leaving: bool = False  # it finishes its requests to make way, while new ones wait
    has_lost_weights: bool = False  # a wake for its requests found that files had changed
    checking: asyncio.Task[None] | None = None  # whether they are back

    num_calls: int = 0
    in_order: asyncio.Lock = field(default_factory=asyncio.Lock)  # for wakes and updates
    sleeps: dict[int, asyncio.Task[SleepReport]] = field(default_factory=dict)  # under way
    last_sleep: int = 0  # the number of the last that succeeded
    num_sleeps_in_engine: int = 0
    num_resumes: int = 0  # under way
    _last_success: int = 0
    _was_left_asleep: bool = False

    def __post_init__(self) -> None:
        self.submit = AsyncSubmitter(self.engine.submit)

    def serves(self, name: str | None) -> bool:
        return name in self.names or name in self.adapters

    @property
    def is_sleeping(self) -> bool:
        return self.engine.snapshot().is_sleeping

    @property
    def is_paused(self) -> bool:
        """Its engine then takes requests in any state, and lets them wait."""
        return self.engine.snapshot().is_paused and not self.num_resumes

    @property
    def holds_memory(self) -> bool:
        return not self.engine.snapshot().sleep_level

    @property
    def is_held(self) -> bool:
        """Asleep at an operator's wish, or about to be, so that requests do not wake it."""
        return self._was_left_asleep or max(self.sleeps, default=0) > self._last_success

    @property
    def is_open(self) -> bool:
        """Whether requests may go in now."""
        is_stopping = self.sleeps or self.is_leaving
        return not (is_stopping or self._was_left_asleep or self.is_sleeping)

    @property
    def is_working(self) -> bool:
        now = self.engine.snapshot()
        return (now.has_requests and not (now.is_sleeping or now.is_paused)) or bool(self.entering)

    @property
    def has_kept_requests(self) -> bool:
        """That the server is to resume. Those that an operator's sleep kept wait for a wake."""
        now = self.engine.snapshot()
        return now.is_sleeping and now.has_requests and not (self._was_left_asleep or now.is_paused)

    def sampling_params(self, given: dict[str, Any]) -> SamplingParams:
        """With the model's defaults. Without any `max_tokens`, the context is the limit."""
        defaults, given = self.engine.inputs.defaults, {"max_tokens": None} | given
        if given["max_tokens"] is None and defaults.max_new_tokens:
            given["max_tokens"] = max(defaults.max_new_tokens, given.get("min_tokens", 0))
        if given.get("prompt_logprobs") == -1:  # the reply's size is estimated from it
            given["prompt_logprobs"] = self.engine.inputs.vocab_size
        return replace(defaults.params, **given)

    def is_wanted(self) -> bool:
        """Whether requests need it to wake, and no sleep stands in their way."""
        has_new = bool(self.queued) and not self.sleeps and not self._was_left_asleep
        return (has_new or self.has_kept_requests) and not self.num_sleeps_in_engine

    def number_call(self) -> int:
        self.num_calls += 1
        return self.num_calls

    def note_success(self, number: int, leaves_asleep: bool) -> None:
        if number > self._last_success:
            self._last_success, self._was_left_asleep = number, leaves_asleep
        if self._was_left_asleep:
            self.refuse_queued(self.held_error())

    def held_error(self) -> EngineSleepingError:
        return EngineSleepingError(f"{self.names[0]!r} is asleep; POST /wake_up first")

    def admit_queued(self) -> None:
        self.entering.update(self.queued)
        for admitted in self._take_queued():
            admitted.set_result(None)

    def refuse_queued(self, error: Exception) -> None:
        for admitted in self._take_queued():
            admitted.set_exception(error)

    async def until_inside(self) -> None:
        """Until the engine has counted every request that was let in."""
        for inside in list(self.entering):
            await inside.wait()
        await asyncio.wrap_future(self.engine.abort([]))

    async def until_sleeps_end(self, before: float = float("inf")) -> None:
        if earlier := [task for number, task in self.sleeps.items() if number < before]:
            await asyncio.wait(earlier)

    def _take_queued(self) -> list[asyncio.Future[None]]:
        waiting, self.queued = self.queued.values(), {}
        return [admitted for admitted in waiting if not admitted.cancelled()]
