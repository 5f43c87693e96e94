"""The front end's side of a replica in another process, whatever carries its messages."""

import itertools
import os
import pickle
import queue
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import Request, Sink
from jaxllm.engine.watchdog import Watchdog
from jaxllm.errors import EngineStalledError, InvalidArgumentError
from jaxllm.files.storage.hub import current_hub_settings
from jaxllm.files.tensors import ALL_ROWS, StoredTensor
from jaxllm.replicas.backends import wire
from jaxllm.replicas.backends.adapters import AdapterSender, with_own_adapters
from jaxllm.replicas.backends.crops import CropSender, with_crops
from jaxllm.replicas.backends.wire import Call, Kind
from jaxllm.replicas.engine import Launch
from jaxllm.replicas.replica import Command, P, Replica, T
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.threads import in_thread, running_future

_MIN_SILENCE_S = 5.0
_START_SILENCE_S = 300.0  # imports and drivers hold the GIL, and a cluster may have no room


class Link(Protocol):
    """To one `Host`. `send` and `receive` block, and raise `EOFError` with the cause of its end."""

    is_placed: bool

    def open(self, setup: bytes) -> None:
        """On the thread that will receive."""

    def send(self, calls: list[wire.Message]) -> None: ...

    def receive(self) -> bytes: ...

    def kill(self) -> None:
        """From any thread, at any time."""

    def wait(self) -> None:
        """After `kill`, until its devices are free."""


@dataclass
class _Listener:
    sink: Sink
    num_unfinished: int


class RemoteReplica(Replica):
    """One thread sends and one receives, so that a frozen replica holds up nobody."""

    def __init__(
        self, index: int, link: Link, launch: Launch, jax_settings: dict[str, Any]
    ) -> None:
        self.index, self.link, self.started = index, link, running_future()
        self.inputs: InputProcessor | None = None
        self._calls: dict[int, Future[Any]] = {wire.START_ID: self.started}
        self._listeners: dict[int, _Listener] = {}
        self._outbox: queue.SimpleQueue[wire.Message | None] = queue.SimpleQueue()
        self._ids, self._failure = itertools.count(wire.START_ID + 1), list[str]()
        self._state: wire.State | None = None
        self._adapters = AdapterSender(self._outbox.put)
        self._crops = CropSender(launch.options.mm_processor_cache_gb * 2**30)
        settings = jax_settings, current_hub_settings(), logger.getEffectiveLevel()
        setup = pickle.dumps(wire.Setup(_portable(launch), *settings))
        timeout_s = launch.options.step_timeout
        self.ended = in_thread(f"jaxllm-replica-{index}", partial(self._read, setup, timeout_s))

    @property
    def is_placed(self) -> bool:
        return self.link.is_placed

    @property
    def failure(self) -> str | None:
        return self._failure[0] if self._failure else None

    def call(self, command: Command[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        function = partial(command, **keywords) if keywords else command
        return self._send(Call(next(self._ids), function, arguments))

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]:
        self._listeners[id_ := next(self._ids)] = _Listener(sink, sum(x.params.n for x in requests))
        return self._send(Call(id_, None, requests))

    def snapshot(self) -> EngineSnapshot:
        assert self._state is not None
        return self._state[0]

    def progress(self) -> dict[Hashable, int]:
        return self._state[1] if self._state else {}

    def close(self) -> None:
        """Ending its process is the quickest way to free all that it holds."""
        self._fail("it was closed")

    def _send(self, call: Call) -> Future[Any]:
        self._calls[call.id] = done = running_future()
        self._outbox.put(call)
        if self._failure:
            self._refuse_all()
        return done

    def _write(self) -> None:
        while True:
            waiting = [self._outbox.get() for _ in range(self._outbox.qsize() or 1)]
            if self._failure:
                return
            if calls := [packed for call in filter(None, waiting) for packed in self._packed(call)]:
                try:
                    self.link.send(calls)
                except Exception as error:
                    return self._fail(_cause(error))
            del waiting, calls  # they may hold a caller's arrays

    def _packed(self, call: wire.Message) -> Iterator[wire.Message]:
        if not isinstance(call, Call) or call.command:
            yield call
            return
        yield from self._adapters.introduce(call.arguments)
        yield from self._crops.introduce(call.arguments)
        try:
            requests = with_own_adapters(call.arguments, self._adapters.reference)
            requests = with_crops(requests, lambda key: None)
            yield call._replace(arguments=wire.pack(list(map(wire.portable, requests))))
        except Exception as error:
            refusal = InvalidArgumentError(f"a request cannot be sent to a replica: {error}")
            self._answer(call.id, Kind.ERROR, refusal)
        yield from self._crops.trim()

    def _read(self, setup: bytes, timeout_s: float) -> None:
        try:
            self.link.open(setup)
            in_thread(f"jaxllm-replica-{self.index}-calls", self._write)
            self._listen(timeout_s and max(timeout_s, _START_SILENCE_S), until_started=True)
            self._listen(timeout_s and max(timeout_s, _MIN_SILENCE_S), until_started=False)
        except Exception as error:
            self._fail(_cause(error))
        self.link.wait()

    def _listen(self, timeout_s: float, until_started: bool) -> None:
        give_up = partial(self._fail, f"it gave no sign of life for {timeout_s:g} s")
        watchdog = Watchdog(timeout_s, lambda: 1.0, give_up)
        try:
            while not (self._failure or (until_started and self.started.done())):
                with watchdog.step():
                    batch = self.link.receive()
                self._dispatch(*wire.unpack(batch, self.inputs))
        finally:
            watchdog.stop()

    def _dispatch(self, state: wire.State | None, events: list[wire.Event]) -> None:
        self._state = state or self._state
        for kind, id_, value in events:
            if kind == Kind.DELTAS:
                if listener := self._listeners.get(id_):
                    deltas = list(map(wire.unflatten, value))
                    listener.num_unfinished -= sum(x.output.finished() for x in deltas)
                    if not listener.num_unfinished:
                        self._listeners.pop(id_, None)
                    listener.sink(deltas)
                continue
            value = value and pickle.loads(value)
            if kind == Kind.LOG:
                logger.log(id_, "replica %d: %s", self.index, value)
            elif kind != Kind.SINK_ERROR:
                self._answer(id_, kind, value)
            elif listener := self._listeners.pop(id_, None):
                listener.sink(value)
        if state and state[0].health != "running":
            self._fail(f"its engine has {state[0].health}")

    def _answer(self, id_: int, kind: int, value: Any) -> None:
        if kind == Kind.ERROR:
            self._listeners.pop(id_, None)
        if done := self._calls.pop(id_, None):
            with suppress(InvalidStateError):
                (done.set_exception if kind == Kind.ERROR else done.set_result)(value)

    def _fail(self, reason: str) -> None:
        """From any thread. The first reason stands."""
        self._failure.append(reason)
        self._outbox.put(None)
        self.link.kill()
        self._refuse_all()

    def _refuse_all(self) -> None:
        for id_ in list(self._calls):
            self._answer(id_, Kind.ERROR, EngineStalledError(self.failure))
        for id_ in list(self._listeners):
            if listener := self._listeners.pop(id_, None):
                listener.sink(EngineStalledError(self.failure))


def host_bytes(tensor: StoredTensor) -> np.ndarray:
    """As bytes, since buffers do not know bfloat16 or FP8."""
    values = tensor.read(ALL_ROWS)
    if isinstance(values, jax.Array):
        if not values.is_fully_addressable:
            raise InvalidArgumentError(
                f"tensor {tensor.name!r} spans several processes; give the engine their mesh"
            )
        # Through another array on the same buffers, or JAX would keep the copy with the caller's.
        parts = [shard.data for shard in values.addressable_shards]
        with default_jax_settings():
            alias = jax.make_array_from_single_device_arrays(values.shape, values.sharding, parts)
            values = np.asarray(alias)
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, EOFError) else f"{type(error).__name__}: {error}"


def _portable(launch: Launch) -> Launch:
    """A dtype may be torch's, which would make every replica import torch."""
    options = launch.options
    given = {field.name: getattr(options, field.name) for field in fields(options)}
    given["dtype"] = getattr(options.dtype, "__name__", str(options.dtype).removeprefix("torch."))
    for name, value in (given := given | {"model": launch.model}).items():
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        given[name] = dict(plain) if isinstance(plain, Mapping) else plain
        try:
            pickle.dumps(given[name])
        except Exception as error:
            raise InvalidArgumentError(f"{name} cannot be sent to a replica: {error}") from None
    return launch._replace(model=given.pop("model"), options=replace(options, **given))
