"""What the front end may ask of one replica, and of the place where replicas run."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.requests.adapter_library import keep_on_host
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import LoadedAdapter, Request, Sink
from jaxllm.errors import EngineClosedError, EngineStalledError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.tensors import StoredTensor
from jaxllm.replicas.engine import Identity, Launch, ReplicaEngine

P = ParamSpec("P")
T = TypeVar("T")
Command = Callable[Concatenate[ReplicaEngine, P], Future[T]]

LOSSES = (EngineStalledError, EngineClosedError)  # after either, a replica is of no further use


class Replica(Protocol):
    """One life of one replica. No method blocks, and calls take effect in the order given.

    Once it is lost, its futures and sinks get one of `LOSSES`.
    """

    started: Future[Identity]
    ended: Future[None]  # its devices are free again
    inputs: InputProcessor | None  # the front end's, which it must be given before a request

    @property
    def is_placed(self) -> bool:
        """False while it waits for a cluster to give it devices."""

    @property
    def failure(self) -> str | None: ...

    def call(self, command: Command[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        """Runs a method of its engine."""

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]: ...

    def snapshot(self) -> EngineSnapshot:
        """It is no older than the latest answer or finished sample that has come."""

    def progress(self) -> dict[Hashable, int]: ...

    def close(self) -> None: ...


class Backend(Protocol):
    can_restart: bool
    shares_devices_with_caller: bool

    def start(self, index: int, launch: Launch) -> Replica:
        """It does not block, if it can restart."""

    def sharing(
        self, tensors: Sequence[StoredTensor]
    ) -> AbstractContextManager[list[StoredTensor]]:
        """The same values, in a form that every replica can read. Entering it may take long."""

    def keep_adapter(self, adapter: Adapter) -> LoadedAdapter:
        """A copy that any replica takes with a request, even one that starts later."""
        return keep_on_host(adapter)

    def close(self) -> None:
        """After every replica has ended."""
