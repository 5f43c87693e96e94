"""What a replica's own process runs: an engine that takes the front end's calls."""

import gc
import logging
import pickle
import queue
import time
import traceback
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import jax

from jaxllm._reporting import logger
from jaxllm.engine.requests.request import SampleDelta
from jaxllm.errors import JaxLLMError
from jaxllm.files.storage.hub import hub_settings
from jaxllm.media.processor import Crop
from jaxllm.replicas.backends import wire
from jaxllm.replicas.backends.adapters import AdapterReceiver, with_own_adapters
from jaxllm.replicas.backends.crops import with_crops
from jaxllm.replicas.backends.wire import Call, Kind
from jaxllm.replicas.engine import ReplicaEngine
from jaxllm.runtime.threads import in_thread

# How old the front end's counts may be. A batch is also the sign of life.
_BUSY_STATE_S, _IDLE_STATE_S = 0.05, 0.5


class Host:
    """One thread gives it calls, and another takes its batches."""

    def __init__(self, setup: bytes) -> None:
        self._engine: ReplicaEngine | None = None
        self._outbox: queue.SimpleQueue[wire.Event] = queue.SimpleQueue()
        self._state_time, self._was_busy = 0.0, False
        self._for_life, self._adapters = ExitStack(), AdapterReceiver()
        self._crops: dict[bytes, Crop] = {}
        started = in_thread("jaxllm-start", partial(self._start, setup))
        started.add_done_callback(partial(self._answer, wire.START_ID))

    def handle(self, messages: list[wire.Message]) -> None:
        """No message may come before the start has been answered."""
        engine = self._engine
        assert engine is not None
        for message in messages:
            if not isinstance(message, Call):
                self._apply(message)
                continue
            id_, command, arguments = message
            try:
                if command is None:
                    sink = partial(self._deliver, id_, set())
                    own = partial(self._adapters.resolve, engine.adapters)
                    requests = with_own_adapters(wire.unpack(arguments, engine.inputs), own)
                    done = engine.submit(with_crops(requests, self._crops.__getitem__), sink)
                else:
                    done = command(engine, *arguments)
            except Exception as error:
                self._outbox.put((Kind.ERROR, id_, wire.portable_error(error)))
            else:
                done.add_done_callback(partial(self._answer, id_))

    def next_batch(self) -> bytes:
        """All that has happened, which is usually one step. It waits only briefly."""
        events = []
        with suppress(queue.Empty):
            events.append(
                self._outbox.get(timeout=_BUSY_STATE_S if self._was_busy else _IDLE_STATE_S)
            )
        events += [self._outbox.get() for _ in range(self._outbox.qsize())]
        is_due = time.monotonic() - self._state_time >= _BUSY_STATE_S
        for place, (kind, id_, value) in enumerate(events):
            if kind == Kind.DELTAS:
                is_due = is_due or any(delta.output.finish_reason for delta in value)
                value = list(map(wire.flatten, value))
            else:
                is_due = True
                # Apart, since a result may hold the tokenizer itself.
                value = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if value is not None else None
            events[place] = int(kind), id_, value
        return wire.pack((self._state() if is_due else None, events))

    def _apply(self, change: wire.AdapterChange | wire.CropChange) -> None:
        if isinstance(change, wire.AdapterChange):
            self._adapters.apply(change)
        elif change.pickled is None:
            del self._crops[change.key]
        else:
            self._crops[change.key] = pickle.loads(change.pickled)

    def _start(self, packed: bytes) -> Any:
        setup: wire.Setup = pickle.loads(packed)
        for name, value in setup.jax_settings.items():
            jax.config.update(name, value)
        logger.handlers, logger.propagate = [_Forwarder(self._outbox)], False
        logger.setLevel(setup.log_level)
        self._for_life.enter_context(hub_settings(*setup.hub_settings))
        self._engine = engine = ReplicaEngine(setup.launch)
        gc.freeze()  # or a full collection would walk the traced programs between two steps
        if engine.background_warm_up:
            engine.background_warm_up.add_done_callback(lambda _: gc.freeze())
        return engine.identity

    def _state(self) -> wire.State | None:
        if self._engine is None:
            return None
        now, self._state_time = self._engine.snapshot(), time.monotonic()
        self._was_busy = now.has_requests and not (now.is_sleeping or now.is_paused)
        return now, {id(sequence): count for sequence, count in self._engine.progress().items()}

    def _answer(self, id_: int, done: Future[Any]) -> None:
        if (error := done.exception()) is None:
            self._outbox.put((Kind.RESULT, id_, done.result()))
            return
        sent = wire.portable_error(error)
        if cause := error.__cause__ or (None if sent is error else error):
            sent.add_note("In the replica:\n" + "".join(traceback.format_exception(cause)))
        self._outbox.put((Kind.ERROR, id_, sent))

    def _deliver(self, id_: int, scored: set[int], deltas: list[SampleDelta] | JaxLLMError) -> None:
        """On the engine's thread, so the packing is left to the other."""
        if isinstance(deltas, JaxLLMError):
            self._outbox.put((Kind.SINK_ERROR, id_, deltas))
            return
        for delta in deltas:
            if delta.prompt_logprobs is not None:  # every delta has them, and the first is enough
                if delta.request_id in scored:
                    delta.prompt_logprobs = None
                scored.add(delta.request_id)
        self._outbox.put((Kind.DELTAS, id_, deltas))


class _Forwarder(logging.Handler):
    """The front end's log may be a notebook's cell, or a server's own format."""

    def __init__(self, outbox: queue.SimpleQueue[wire.Event]) -> None:
        super().__init__()
        self._outbox = outbox

    def emit(self, record: logging.LogRecord) -> None:
        self._outbox.put((Kind.LOG, record.levelno, self.format(record)))
