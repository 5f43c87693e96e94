"""What an engine's processes say to each other. Process 0 leads, and the others follow.

A team of one has no channels, so the same code runs on one host.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jaxllm.errors as errors
from jaxllm.errors import EngineError, EngineStalledError, JaxLLMError
from jaxllm.runtime.hosts.channel import Channel

_T = TypeVar("_T")
_Inbox = queue.SimpleQueue[Any]

_PING_S = 1.0
_GOODBYE_S = 10.0
_LOST = object()


class Team:
    """Once a process is lost, every wait raises `EngineStalledError` with the reason."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        channels: Mapping[int, Channel] | None = None,
        silence_s: float | None = None,
    ) -> None:
        """`channels` are by the peer's rank. One that is silent for `silence_s` counts as lost."""
        self.rank, self.size, self._channels = rank, size, dict(channels or {})
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._orders = _Inbox()
        self._votes = {peer: _Inbox() for peer in self._channels}
        self._answers: dict[int, _Inbox] = {}  # by the question's number
        self._numbers, self._answerers = itertools.count(), dict[str, Callable[..., Any]]()
        self._can_answer, self._ended, self._lock = threading.Event(), False, threading.Lock()
        self._is_over = threading.Event()
        self._listeners = [_start(self._listen, peer, silence_s) for peer in self._channels]
        for channel in self._channels.values():
            _start(self._ping, channel)

    @property
    def leads_others(self) -> bool:
        return self.rank == 0 and self.size > 1

    def tell(self, name: str, *arguments: Any) -> None:
        """The leader's order. Followers carry orders out in turn, and do not reply."""
        if self.leads_others:
            self._send("order", name, *arguments)

    def next_order(self) -> tuple[str, list[Any]]:
        name, *arguments = self._take(self._orders)
        return name, arguments

    def ask(self, name: str, *arguments: Any) -> Callable[[], list[Any]]:
        """Any thread of the leader may ask. Call the result for the followers' answers, by rank."""
        if not self.leads_others:
            return list
        number = next(self._numbers)
        self._answers[number] = inbox = _Inbox()
        self._send("question", number, name, *arguments)

        def wait() -> list[Any]:
            answers = sorted(self._take(inbox) for _ in self._channels)
            del self._answers[number]
            _raise_first({peer: error for peer, error, _ in answers})
            return [value for *_, value in answers]

        return wait

    def answer_with(self, **answerers: Callable[..., Any]) -> None:
        """Each call gets a thread, so that orders do not wait for it."""
        self._answerers = answerers
        self._can_answer.set()

    def gather(self, subject: str, value: _T) -> list[_T]:
        """Every process's value, by rank. All must gather the same subjects in the same order."""
        if self.size == 1:
            return [value]
        if self.rank:
            self._send("vote", subject, value)
            return self._take(self._votes[0])
        values = [value]
        for peer in sorted(self._votes):
            their_subject, theirs = self._take(self._votes[peer])
            if their_subject != subject:
                self.fail(f"process {peer} is at {their_subject!r}, and process 0 at {subject!r}")
            values.append(theirs)
        self._send("vote", *values)
        return values

    def from_leader(self, subject: str, value: _T) -> _T:
        return self.gather(subject, value)[0]

    def differences(self, subject: str, fields: Mapping[str, str]) -> str | None:
        """Names one of `fields` in which the processes differ, if they do."""
        first, *others = self.gather(subject, dict(fields))
        for rank, other in enumerate(others, start=1):
            for name in sorted(first.keys() | other.keys()):
                if first.get(name) != other.get(name):
                    values = f"{first.get(name)} on process 0, but {other.get(name)}"
                    return f"{name} is {values} on process {rank}"
        return None

    @contextmanager
    def together(self, subject: str) -> Iterator[None]:
        """If the block fails in any process, it raises in all, so that all can undo it alike."""
        try:
            yield
        except Exception as error:
            self.gather(subject, _describe(error))
            raise
        _raise_first(dict(enumerate(self.gather(subject, None))))

    def check(self) -> None:
        if self.failure:
            raise EngineStalledError(self.failure)

    def fails_soon(self) -> bool:
        """Gives the news of a lost process a moment to arrive."""
        return self.size > 1 and self._is_over.wait(_PING_S) and bool(self.failure)

    def fail(self, reason: str) -> None:
        """Ends the team. The other processes are told why."""
        with self._lock:
            if self._ended:
                return
            self._ended, self.failure = True, reason
        for inbox in (self._orders, *self._votes.values(), *list(self._answers.values())):
            inbox.put(_LOST)
        # On threads, since a peer that has stopped reading would block them.
        for thread in [_start(_say_last, channel, reason) for channel in self._channels.values()]:
            thread.join(_PING_S)
        self._hang_up()
        self.on_failure()

    def close(self) -> None:
        """Ends the team in good order. The leader waits for its followers to go first."""
        self._ended = True
        for listener in self._listeners if self.leads_others else ():
            listener.join(_GOODBYE_S)
        self._hang_up()

    def expect_end(self) -> None:
        """From now on, it is no failure when a process goes."""
        self._ended = True

    def _hang_up(self) -> None:
        self._is_over.set()
        for channel in self._channels.values():
            channel.close()

    def _send(self, *message: Any) -> None:
        for channel in self._channels.values():
            with suppress(OSError):  # the listener finds out too, and may have heard why
                channel.send(message)
        self.check()

    def _take(self, inbox: _Inbox) -> Any:
        """What came before a failure is still delivered."""
        if (self.failure and inbox.empty()) or (item := inbox.get()) is _LOST:
            raise EngineStalledError(self.failure)
        return item

    def _listen(self, peer: int, silence_s: float | None) -> None:
        try:
            while True:
                kind, *content = self._channels[peer].receive(silence_s)
                if kind == "order":
                    self._orders.put(content)
                elif kind == "vote":
                    self._votes[peer].put(content)
                elif kind == "question":
                    _start(self._answer, *content)
                elif kind == "answer":
                    self._answers[content[0]].put((peer, *content[1:]))
                elif kind == "failure":
                    self.fail(content[0])
        except (OSError, ValueError) as error:  # the second, if the socket was closed here
            self.fail(f"process {peer} is lost: {error}")

    def _answer(self, number: int, name: str, *arguments: Any) -> None:
        self._can_answer.wait()
        try:
            reply = None, self._answerers[name](*arguments)
        except Exception as error:
            reply = _describe(error), None  # type: ignore[assignment]
        with suppress(EngineStalledError):
            self._send("answer", number, *reply)

    def _ping(self, channel: Channel) -> None:
        with suppress(OSError):
            while not self._is_over.wait(_PING_S):
                channel.send(["ping"])


def _start(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="jaxllm-team", daemon=True)
    thread.start()
    return thread


def _say_last(channel: Channel, reason: str) -> None:
    with suppress(OSError):
        channel.send(["failure", reason])


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, JaxLLMError):
        return type(error).__name__, str(error)
    return EngineError.__name__, f"{type(error).__name__}: {error}"


def _raise_first(errors_by_rank: Mapping[int, Any]) -> None:
    for rank, error in errors_by_rank.items():
        if error:
            raise getattr(errors, error[0], EngineError)(f"on process {rank}, {error[1]}")
