"""The one thread that drives an engine. Callers send it commands, which run between steps.

Signals go to the main thread, so Ctrl-C can never land in the middle of a step.
"""

import atexit
import math
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from jaxllm._reporting import logger
from jaxllm.engine.build import Parts
from jaxllm.engine.handle import SleepMode
from jaxllm.engine.requests.request import Request, SampleDelta, Sink
from jaxllm.engine.watchdog import Watchdog, format_stacks
from jaxllm.errors import (
    EngineClosedError,
    EngineError,
    EngineStalledError,
    JaxLLMError,
    WeightsMissingError,
    as_jaxllm_error,
)
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.threads import exit_now

_T = TypeVar("_T")

_CLOSE_TIMEOUT_S = 120


class Lifecycle(Protocol):
    """What the loop needs of a `Sleeper`."""

    def recover(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class _Command:
    action: str  # for the message if it fails
    run: Callable[[], Any]
    is_change: bool = False
    sleep_mode: SleepMode | None = None  # also of a pause
    is_last: bool = False
    done: Future[Any] = field(default_factory=Future)

    def begin(self) -> bool:
        """False if the caller has withdrawn the command."""
        return self.done.running() or self.done.set_running_or_notify_cancel()

    def refuse(self, error: EngineError) -> None:
        if self.begin():
            self.done.set_exception(error)


@dataclass
class _Listener:
    sink: Sink
    num_unfinished: int


class EngineLoop:
    """Every command's future and every request's sink gets an answer, whatever fails."""

    def __init__(self, parts: Parts, lifecycle: Lifecycle, step_timeout_s: float) -> None:
        self._parts, self._lifecycle = parts, lifecycle
        self._engine, self._team = parts.engine, parts.team
        self._changes: deque[_Command] = deque()  # behind one that waits for its requests
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._listeners: dict[int, _Listener] = {}
        self._stopped, self._fewer_collections = threading.Event(), FewerCollections()
        self._process_id = os.getpid()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run,), name="jaxllm-engine", daemon=True
        )
        self._is_stalled, self._step_timeout_s = False, step_timeout_s
        self._watchdog = Watchdog(step_timeout_s, self._patience, self._declare_stall)
        self._team.on_failure = self._note_lost_process
        atexit.register(self._close_at_exit)
        self._thread.start()

    def call(self, action: str, run: Callable[[], _T]) -> Future[_T]:
        return self._send(_Command(action, run))

    def change(self, action: str, run: Callable[[], _T], can_withdraw: bool = False) -> Future[_T]:
        """Changes run in the order given, with no step in flight."""
        return self._send(_Command(action, run, is_change=True), can_withdraw)

    def stop(
        self, action: Literal["sleep", "pause"], run: Callable[[SleepMode], _T], mode: SleepMode
    ) -> Future[_T]:
        """A change that in mode "wait" lets the requests finish, unless a later one aborts."""
        command: _Command = _Command(action, lambda: run(command.sleep_mode or mode), True, mode)
        return self._send(command)

    def add(self, requests: list[Request], sink: Sink) -> Future[None]:
        def run() -> None:
            self._engine.add(requests)
            self._listeners |= {x.id: _Listener(sink, x.params.n) for x in requests}

        return self.call("add", run)

    def fail_requests(self, error: JaxLLMError) -> Future[None]:
        def run() -> None:
            self._engine.forget_requests()
            self._fail_requests(error)

        return self.call("dropping requests", run)

    @property
    def has_requests(self) -> bool:
        return bool(self._listeners)

    @property
    def health(self) -> Literal["running", "closed", "stalled"]:
        if self._team.failure or self._is_stalled:
            return "stalled"
        return "closed" if self._stopped.is_set() else "running"

    def check_open(self) -> None:
        if self._stopped.is_set() or self._team.failure:
            raise self._end_error()

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return
        self._send(_Command("close", self._lifecycle.close, is_last=True))
        # The garbage collector can call this on the engine's own thread.
        is_own_thread = threading.current_thread() is self._thread
        if not is_own_thread and not self._stopped.wait(_CLOSE_TIMEOUT_S):
            logger.warning("the engine is still busy, and will free the device when it is done")

    def _close_at_exit(self) -> None:
        """The process aborts if Python shuts down while the thread is inside XLA."""
        try:
            self.close()
        except KeyboardInterrupt:
            exit_now(130)
        if self._is_stalled and self._thread.is_alive():
            exit_now(1)

    def _send(self, command: _Command, can_withdraw: bool = False) -> Future[Any]:
        if os.getpid() != self._process_id:
            raise EngineError("an engine does not survive fork(); start one in each process")
        if not can_withdraw:  # it runs even if its caller gives up
            command.begin()
        self._commands.put(command)
        if self._stopped.is_set():
            self._refuse_commands()
        return command.done

    def _run(self) -> None:
        try:
            with default_jax_settings():
                while self._serve_commands():
                    if self._engine.has_work:
                        self._advance(self._engine.step)
                    self._apply_changes()
                    self.check_open()
        except EngineStalledError:  # the step came back after all, or a process is lost
            self._end()
            self._lifecycle.close()
        finally:
            self._watchdog.stop()
            self._end()
            atexit.unregister(self._close_at_exit)

    def _end(self) -> None:
        self._fewer_collections.switch(False)
        self._fail_requests(self._end_error())
        while self._changes:
            self._changes.popleft().refuse(self._end_error())
        self._stopped.set()
        self._refuse_commands()

    def _end_error(self) -> EngineError:
        if failure := self._team.failure:
            return EngineStalledError(f"{failure}, so the engine has stopped; start all again")
        if not self._is_stalled:
            return EngineClosedError("the engine is closed")
        return EngineStalledError(
            f"a step did not return within step_timeout={self._step_timeout_s:g} s, so the engine "
            "has stopped. If the device is hung, only a new process can use it again"
        )

    def _patience(self) -> float:
        """Compiling may be slow, and grammars have a limit that fails only their own request."""
        parts = self._parts
        if self._thread.ident in parts.compiler.busy_threads or parts.packer.is_masking:
            return math.inf
        # A crop cannot be cut, and may cost as much as many steps.
        return 1 + self._engine.encoder_cost / parts.info.capacity.max_num_batched_tokens

    def _declare_stall(self) -> None:
        """On the watchdog's thread, while the engine's is inside a step."""
        # Read these first, since a replica is killed as soon as its health shows the stall.
        batch, stacks = self._engine.latest_plan, format_stacks()
        self._is_stalled, team = True, self._team
        if not team.failure:
            logger.error("%s. The batch: %s\n%s", self._end_error(), batch, stacks)
        self._end()
        if team.size > 1:
            team.fail(f"a step did not return within step_timeout={self._step_timeout_s:g} s")

    def _note_lost_process(self) -> None:
        logger.error("%s", self._end_error())
        self._watchdog.give_up()
        self.call("waking the thread", lambda: None)

    def _serve_commands(self) -> bool:
        """Blocks while the engine is idle. False once it is closed."""
        self._fewer_collections.switch(self._engine.has_work)
        # Only those already waiting, so that a flood of commands cannot hold up the steps.
        for _ in range(self._commands.qsize() or int(not self._engine.has_work)):
            if not self._serve(self._commands.get()):
                return False
        return True

    def _serve(self, command: _Command) -> bool:
        if command.is_change:
            # The way out of a long wait. Requests end only if one of the sleeps succeeds.
            for earlier in self._changes if command.sleep_mode == "abort" else ():
                if earlier.sleep_mode == "wait":
                    earlier.sleep_mode = "abort"
            self._changes.append(command)
            self._apply_changes()
        else:
            self._execute(command)
        return not command.is_last

    def _apply_changes(self) -> None:
        while self._changes:
            first, engine = self._changes[0], self._engine
            engine.draining_for = first.action if first.sleep_mode == "wait" else None
            if engine.draining_for and engine.has_work:
                return
            engine.draining_for = None
            self._advance(self._engine.flush)
            self._execute(self._changes.popleft())

    def _execute(self, command: _Command) -> None:
        if not command.begin():
            return
        try:
            result = command.run()
        except Exception as error:
            self._deliver_deltas()  # it may have aborted requests before it failed
            command.done.set_exception(as_jaxllm_error(command.action, error))
            return
        self._deliver_deltas()
        command.done.set_result(result)

    def _advance(self, step: Callable[[], None]) -> None:
        with self._watchdog.step():
            self.check_open()
            error = self._attempt(step)
        self.check_open()
        if error:
            self._fail_requests(error)
        self._deliver_deltas()

    def _attempt(self, step: Callable[[], None]) -> JaxLLMError | None:
        try:
            step()
        except WeightsMissingError as error:
            self._engine.forget_requests()
            return error
        except Exception as error:
            if self._team.fails_soon():  # a collective can be the first to notice
                return self._end_error()
            logger.exception("a step failed; dropping every request")
            try:
                self._lifecycle.recover()
            except Exception:
                logger.exception("the engine could not recover, and is now asleep")
            return as_jaxllm_error("a step", error)
        return None

    def _deliver_deltas(self) -> None:
        by_sink: defaultdict[Sink, list[SampleDelta]] = defaultdict(list)
        for delta in self._engine.take_deltas():
            listener = self._listeners[delta.request_id]
            by_sink[listener.sink].append(delta)
            listener.num_unfinished -= delta.output.finished()
            if not listener.num_unfinished:
                del self._listeners[delta.request_id]
        for sink, deltas in by_sink.items():
            sink(deltas)

    def _fail_requests(self, error: JaxLLMError) -> None:
        for sink in {listener.sink for listener in self._listeners.values()}:
            sink(error)
        self._listeners.clear()

    def _refuse_commands(self) -> None:
        while True:
            try:
                command = self._commands.get_nowait()
            except queue.Empty:
                return
            command.refuse(self._end_error())
