"""All that `LLM`, `AsyncLLM`, the server and the command line may ask of an engine."""

import os
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, cast, get_args

import numpy as np

import jaxllm._checks as check
from jaxllm.engine.requests.adapter_library import AdapterLibrary
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import Request, Sink
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.stats import Stats
from jaxllm.errors import JaxLLMError
from jaxllm.outputs import SleepReport

SleepMode = Literal["abort", "wait", "keep"]
TAGS = WEIGHTS, KV_CACHE, SCHEDULING = "weights", "kv_cache", "scheduling"

_MAX_VERSION_LENGTH = 256


class EngineInfo(NamedTuple):
    """What start-up settled. Sizes are of one device."""

    name: str
    family: str
    dtype: np.dtype
    devices: str
    num_devices: int
    capacity: Capacity
    has_prefix_caching: bool
    sleep_level: int  # the default
    weight_bytes: int
    cache_bytes: int
    device_bytes: int  # all that it takes when awake; a CPU's devices count as one
    num_replicas: int = 1
    max_loras: int = 0  # 0 without `enable_lora`


class EngineSnapshot(NamedTuple):
    health: Literal["running", "closed", "stalled", "down"]  # the last only of a replica
    is_sleeping: bool
    sleep_level: int  # above 0 only while weights and cache are both freed
    weight_version: str
    has_all_weights: bool
    has_requests: bool  # running, waiting or kept; one counts once its `submit` is done
    num_running: int
    num_waiting: int
    cache_usage: float  # of the fullest pool
    stats: Stats  # not a copy: it goes on counting
    replicas: tuple["EngineSnapshot", ...] = ()  # of each, if it has replicas
    num_restarts: int = 0
    is_paused: bool = False
    running_adapters: tuple[str, ...] = ()  # each by its `lora_name`
    waiting_adapters: tuple[str, ...] = ()


class EngineHandle(Protocol):
    """For any thread. Bad arguments raise at once, and every future gets an answer.

    Sleeps, wakes, pauses, updates and saves run in the order given. Only an update can be
    cancelled.
    """

    info: EngineInfo
    inputs: InputProcessor
    adapters: AdapterLibrary
    background_warm_up: Future[None] | None  # if it was started with one

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]:
        """Queues all of the requests, or none."""

    def abort(self, request_ids: list[int]) -> Future[None]: ...

    def fail_requests(self, error: JaxLLMError) -> Future[None]: ...

    def reset_prefix_cache(self) -> Future[None]: ...

    def clear_cache(self) -> Future[None]:
        """Resets the prefix cache, and has running requests compute their state again."""

    def pause(self, mode: str, clears_cache: bool) -> Future[None]:
        """Until `resume`, requests wait, whether it is awake or asleep."""

    def resume(self) -> Future[None]: ...

    def sleep(self, level: int | None, mode: str) -> Future[SleepReport]: ...

    def sleep_without_loss(self) -> Future[SleepReport]:
        """Frees the device in a sleep that loses no request and no weight, or fails."""

    def step_aside(self) -> Future[bool]:
        """Like `sleep_without_loss`, but as deeply as it can, and only if it is idle."""

    def wake_up(self, tags: str | Iterable[str] | None) -> Future[SleepReport]: ...

    def can_restore_weights(self) -> Future[bool]:
        """Whether a wake would leave no weight missing."""

    def update_weights(self, weights: Any, version: str | int | None) -> Future[str]: ...

    def save_checkpoint(self, path: str | os.PathLike[str]) -> Future[None]: ...

    def write_safetensors(self, folder: Path) -> Future[None]:
        """The weights alone, for `jaxllm bench sleep`."""

    def read_taps(self) -> Future[dict[str, np.ndarray]]:
        """What the layers reported in the latest decode step, by the names in `_taps`."""

    def snapshot(self) -> EngineSnapshot: ...

    def progress(self) -> dict[Hashable, int]:
        """How many tokens are computed of each running sequence."""

    def warm_up(self, programs: Iterable[tuple[str, int]] | None = None) -> None:
        """Blocks its caller, so that Ctrl-C stops it and requests keep running."""

    def close(self) -> None: ...


def check_sleep(level: Any, mode: Any, default_level: int) -> tuple[int, SleepMode]:
    level = default_level if level is None else check.integer("level", level, 0, 2)
    return level, cast(SleepMode, check.choice("mode", mode, get_args(SleepMode)))


def check_pause(mode: Any, clear_cache: Any) -> tuple[SleepMode, bool]:
    return check_sleep(0, mode, 0)[1], check.flag("clear_cache", clear_cache)


def check_version(version: Any) -> str | None:
    if version is not None and not isinstance(version, str):
        version = str(check.integer("weight_version, unless a string,", version, 0))
    if version is not None and not 0 < len(version) <= _MAX_VERSION_LENGTH:
        check.refuse("weight_version", f"1 to {_MAX_VERSION_LENGTH} characters", version)
    return version


def check_tags(tags: Any) -> set[str]:
    if not isinstance(tags, Iterable | None):
        check.refuse("tags", "a list of tags", tags)
    tags = TAGS if tags is None else [tags] if isinstance(tags, str) else tags
    return {check.choice("each tag", tag, TAGS) for tag in tags}
