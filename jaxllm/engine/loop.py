"""The one thread that drives an engine. Callers send it commands, which run between steps.

Signals go to the main thread, so Ctrl-C can never land in the middle of a step.
"""

import atexit
import os
import queue
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from jaxllm._reporting import logger
from jaxllm.engine.core import Engine
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.engine.watchdog import Watchdog, format_stacks
from jaxllm.errors import (
    EngineClosedError,
    EngineError,
    EngineStalledError,
    JaxLLMError,
    WeightsMissingError,
)
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.sleep.sleeper import Sleeper

# Called on the engine's thread, once a step at most. An error ends all of the sink's requests.
Sink = Callable[[list[SampleDelta] | JaxLLMError], None]

_CLOSE_TIMEOUT_S = 120


@dataclass
class _Command:
    name: str  # of a method of the engine; for a change, of the sleeper
    arguments: tuple[Any, ...]
    sink: Sink | None = None
    is_change: bool = False
    error: JaxLLMError | None = None  # with which every request then ends
    done: Future[Any] = field(default_factory=Future)

    def begin(self) -> bool:
        """False if the caller has withdrawn it."""
        return self.done.running() or self.done.set_running_or_notify_cancel()

    def refuse(self, error: EngineError) -> None:
        if self.begin():
            self.done.set_exception(error)

    def is_sleep(self, mode: str) -> bool:
        return self.name == "sleep" and self.arguments[1] == mode


@dataclass
class _Listener:
    sink: Sink
    num_unfinished: int


class EngineThread:
    """Every command's future and every request's sink gets an answer, whatever fails."""

    def __init__(self, engine: Engine, sleeper: Sleeper, step_timeout_s: float) -> None:
        self.engine, self.sleeper = engine, sleeper
        self._changes: deque[_Command] = deque()  # behind a sleep that waits for its requests
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._listeners: dict[int, _Listener] = {}
        self._stopped = threading.Event()
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._run, name="jaxllm-engine", daemon=True)
        self.is_stalled, self._step_timeout_s = False, step_timeout_s
        self._watchdog = Watchdog(step_timeout_s, self._is_excused, self._declare_stall)
        engine.team.on_failure = self._note_lost_process
        atexit.register(self._close_at_exit)
        self._thread.start()

    def call(self, name: str, *arguments: Any) -> Future[Any]:
        return self._send(_Command(name, arguments))

    def change(self, name: str, *arguments: Any) -> Future[Any]:
        """Changes run in the order given, with no step in flight."""
        return self._send(_Command(name, arguments, is_change=True))

    def add(self, requests: list[Request], sink: Sink) -> Future[Any]:
        return self._send(_Command("add", (requests,), sink))

    def drop_requests(self, error: JaxLLMError) -> Future[Any]:
        return self._send(_Command("forget_requests", (), error=error))

    @property
    def has_requests(self) -> bool:
        """Running, waiting or kept. One counts once its `add` is done."""
        return bool(self._listeners)

    def check_open(self) -> None:
        if self._stopped.is_set() or self.engine.team.failure:
            raise self._end_error()

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return
        self.change("close")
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
        if self.is_stalled and self._thread.is_alive():
            exit_now(1)

    def _send(self, command: _Command) -> Future[Any]:
        if os.getpid() != self._process_id:
            raise EngineError("an engine does not survive fork(); start one in each process")
        # Only an update can be withdrawn, since it would read arrays that the caller has gone on
        # to change. Everything else runs even if its caller gives up.
        if command.name != "update_weights":
            command.begin()
        self._commands.put(command)
        if self._stopped.is_set():
            self._refuse_commands()
        return command.done

    def _run(self) -> None:
        try:
            with default_jax_settings():
                while self._serve_commands():
                    if self.engine.has_work:
                        self._advance(self.engine.step)
                    self._apply_changes()
                    self.check_open()
        except EngineStalledError:  # the step came back after all, or a process is lost
            self._end()
            self.sleeper.close()
        finally:
            self._watchdog.stop()
            self._end()
            atexit.unregister(self._close_at_exit)

    def _end(self) -> None:
        self._fail_requests(self._end_error())
        while self._changes:
            self._changes.popleft().refuse(self._end_error())
        self._stopped.set()
        self._refuse_commands()

    def _end_error(self) -> EngineError:
        if failure := self.engine.team.failure:
            return EngineStalledError(f"{failure}, so the engine has stopped; start all again")
        if not self.is_stalled:
            return EngineClosedError("the engine is closed")
        return EngineStalledError(
            f"a step did not return within step_timeout={self._step_timeout_s:g} s, so the engine "
            "has stopped. If the device is hung, only a new process can use it again"
        )

    def _is_excused(self) -> bool:
        """Compiling may be slow, and grammars have a limit that fails only their own request."""
        engine = self.engine
        return self._thread.ident in engine.compiler.busy_threads or engine.launcher.is_masking

    def _declare_stall(self) -> None:
        """On the watchdog's thread, while the engine's is inside a step."""
        self.is_stalled, team = True, self.engine.team
        if not team.failure:
            batch, stacks = self.engine.describe_batch(), format_stacks()
            logger.error("%s. The batch: %s\n%s", self._end_error(), batch, stacks)
        self._end()
        if team.size > 1:
            team.fail(f"a step did not return within step_timeout={self._step_timeout_s:g} s")

    def _note_lost_process(self) -> None:
        logger.error("%s", self._end_error())
        self._watchdog.give_up()
        self.call("take_updates")  # wakes an idle thread

    def _serve_commands(self) -> bool:
        """Blocks while the engine is idle. False once it is closed."""
        # Only those already waiting, so that a flood of commands cannot hold up the steps.
        for _ in range(self._commands.qsize() or int(not self.engine.has_work)):
            if not self._serve(self._commands.get()):
                return False
        return True

    def _serve(self, command: _Command) -> bool:
        if command.is_change and command.name != "close":
            # The way out of a long wait. Requests end only if one of the sleeps succeeds.
            for earlier in self._changes if command.is_sleep("abort") else ():
                if earlier.is_sleep("wait"):
                    earlier.arguments = earlier.arguments[0], "abort"
            self._changes.append(command)
            self._apply_changes()
        else:
            self._execute(command)
        return command.name != "close"

    def _apply_changes(self) -> None:
        while self._changes:
            self.engine.is_draining = self._changes[0].is_sleep("wait") and self.engine.has_work
            if self.engine.is_draining:
                return
            self._advance(self.engine.pause)
            self._execute(self._changes.popleft())

    def _execute(self, command: _Command) -> None:
        if not command.begin():
            return
        target = self.sleeper if command.is_change else self.engine
        try:
            result = getattr(target, command.name)(*command.arguments)
        except Exception as error:
            self._deliver_updates()  # it may have aborted requests before it failed
            command.done.set_exception(as_jaxllm_error(command.name, error))
            return
        if command.error:
            self._fail_requests(command.error)
        if command.sink:
            for request in command.arguments[0]:
                self._listeners[request.id] = _Listener(command.sink, request.params.n)
        self._deliver_updates()
        command.done.set_result(result)

    def _advance(self, step: Callable[[], None]) -> None:
        with self._watchdog.step():
            self.check_open()
            error = self._attempt(step)
        self.check_open()
        if error:
            self._fail_requests(error)
        self._deliver_updates()

    def _attempt(self, step: Callable[[], None]) -> JaxLLMError | None:
        try:
            step()
        except WeightsMissingError as error:
            self.engine.forget_requests()
            return error
        except Exception as error:
            if self.engine.team.fails_soon():  # a collective can be the first to notice
                return self._end_error()
            logger.exception("a step failed; dropping every request")
            try:
                self.sleeper.recover()
            except Exception:
                logger.exception("the engine could not recover, and is now asleep")
            return as_jaxllm_error("a step", error)
        return None

    def _deliver_updates(self) -> None:
        by_sink: defaultdict[Sink, list[SampleDelta]] = defaultdict(list)
        for update in self.engine.take_updates():
            listener = self._listeners[update.request_id]
            by_sink[listener.sink].append(update)
            listener.num_unfinished -= update.delta.finished()
            if not listener.num_unfinished:
                del self._listeners[update.request_id]
        for sink, updates in by_sink.items():
            sink(updates)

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


def exit_now(status: int) -> NoReturn:
    """Without the clean-up, in which XLA would wait for a step that never ends."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)


def as_jaxllm_error(action: str, error: Exception) -> JaxLLMError:
    if isinstance(error, JaxLLMError):
        return error
    wrapped = EngineError(f"{action} failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
