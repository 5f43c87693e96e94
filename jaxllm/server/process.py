"""The life of a server process: starting its models, draining, and dying after a stall."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax
import uvicorn

from jaxllm._local_engine import start_engine
from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import EngineError, InvalidArgumentError, JaxLLMError
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.memory.host_memory import available_host_bytes
from jaxllm.runtime.threads import exit_now
from jaxllm.server.app import is_healthy, make_app
from jaxllm.server.fleet import Fleet
from jaxllm.server.metrics import log_periodically
from jaxllm.server.served_model import Model
from jaxllm.server.settings import Settings
from jaxllm.server.transport.connection import Connection

_STALL_GRACE_S = 3.0  # for the errors to reach their clients, and for a probe to see the 503
_ABORT_GRACE_S = 5


def serve(
    names_of: Sequence[tuple[str, Sequence[str]]],
    address: tuple[str, int],
    engine_keywords: dict[str, Any],
    settings: Settings,
    warms_up: bool | None,
) -> None:
    """`names_of` has each model with the names that it is served under."""
    if len(names_of) > 1 or settings.idle_sleep_seconds:
        engine_keywords = engine_keywords | {"enable_sleep_mode": True}
    options = EngineOptions.from_keywords(engine_keywords, warns=False)
    if options.nnodes > 1 and len(names_of) > 1:
        raise InvalidArgumentError("with --nnodes, a server takes one model")
    with ExitStack() as stack:
        if options.node_rank == 0:  # first, so that a taken port fails at once
            listener = stack.enter_context(_bind(*address))
        # A lone model needs no budget, and JAX must not start before the hosts have met.
        fleet = Fleet([], _budget_bytes(options) if len(names_of) > 1 else 0, settings)
        # Each sleeps before the next starts, so that all get their full share. The first stays up.
        for source, names in reversed(names_of):
            if fleet.models:
                asyncio.run(fleet.evict(fleet.models[0]))
            engine = start_engine(source, engine_keywords)  # on a follower, it does not return
            stack.callback(engine.close)
            if jax.default_backend() == "gpu" if warms_up is None else warms_up:
                engine.warm_up()
            fleet.models.insert(0, Model(names, engine))
        _listen(listener, *address)
        gc.freeze()  # or a full collection would walk the traced programs between two steps
        # uvicorn raises the signal again once it has drained, which would skip the clean-up.
        signal.signal(signal.SIGTERM, lambda *_: None)
        _Server(fleet, settings).run([listener])


def _budget_bytes(options: EngineOptions) -> int:
    devices = options.choose_devices().local
    is_gpu = devices[0].platform == "gpu"
    return GpuMemory(*devices).allocatable_bytes() if is_gpu else available_host_bytes()


class _Server(uvicorn.Server):
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        config = uvicorn.Config(
            make_app(fleet, settings),
            log_level="warning",
            lifespan="off",
            http=Connection,
            ws="none",
            # Longer than clients keep an idle connection, or one could close just as it is reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _ABORT_GRACE_S,
        )
        super().__init__(config)
        self._fleet, self._settings = fleet, settings
        self._chores: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        chores = [log_periodically(self._fleet), self._exit_after_stall()]
        if seconds := self._settings.idle_sleep_seconds:
            chores.append(self._fleet.sleep_idle_models(seconds))
        self._chores = list(map(asyncio.create_task, chores))
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            logger.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("finishing requests, for at most %g s", self._settings.shutdown_timeout)
        self._chores.append(asyncio.create_task(self._abort_late_requests()))
        await super().shutdown(sockets)
        if self.force_exit and self.server_state.tasks:  # a second Ctrl-C; let their aborts go out
            await asyncio.wait(self.server_state.tasks, timeout=_ABORT_GRACE_S)
        if not is_healthy(self._fleet):
            exit_now(1)

    async def _abort_late_requests(self) -> None:
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.1)
        for model in self._fleet.models:
            with suppress(JaxLLMError):
                await self._fleet.start_sleep(model, 0, "abort")

    async def _exit_after_stall(self) -> None:
        while is_healthy(self._fleet):
            await asyncio.sleep(0.2)
        logger.error("an engine has stopped, so the server exits in %g s", _STALL_GRACE_S)
        await asyncio.sleep(_STALL_GRACE_S)
        exit_now(1)


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so connections are refused until the models are ready."""
    with _naming_address(host, port):
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)  # without SO_REUSEADDR, which would let a second server bind too
        except OSError:  # the last server's closed connections may linger on the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    return listener


def _listen(listener: socket.socket, host: str, port: int) -> None:
    """uvloop would hide a failure here."""
    with _naming_address(host, port):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server's sake
        listener.listen()


@contextmanager
def _naming_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise EngineError(f"cannot listen on {host!r}, port {port}: {error}") from None
