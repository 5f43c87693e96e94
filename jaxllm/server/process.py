"""The life of a server process: starting its models, draining, and dying after a stall."""

import asyncio
import gc
import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import uvicorn
from fastapi import FastAPI

from jaxllm._reporting import logger
from jaxllm._start import start_engine
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import EngineError, InvalidArgumentError, JaxLLMError
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.memory.host_memory import available_host_bytes
from jaxllm.runtime.threads import exit_now
from jaxllm.server.adapters import check_listed, load_listed
from jaxllm.server.app import make_app
from jaxllm.server.fleet import Fleet
from jaxllm.server.logs import about_model
from jaxllm.server.metrics import log_periodically
from jaxllm.server.operator_calls import OperatorCalls
from jaxllm.server.served_model import Model
from jaxllm.server.settings import ModelSpec, Settings
from jaxllm.server.transport.connection import Connection

_STALL_GRACE_S = 3.0  # for the errors to reach their clients, and for a probe to see the 503
_ABORT_GRACE_S = 5


def serve(specs: Sequence[ModelSpec], settings: Settings) -> None:
    if os.getpid() == 1:  # a container's first process gets no signal for which it has no handler
        signal.signal(signal.SIGTERM, lambda number, _: exit_now(128 + number))
    if sleeps_by_itself := bool(len(specs) > 1 or settings.idle_sleep_seconds):
        sleeps = {"enable_sleep_mode": True}
        specs = [replace(x, engine_keywords=x.engine_keywords | sleeps) for x in specs]
    options, address = _read_options(specs), (settings.host, settings.port)
    with ExitStack() as stack:
        if options[0].node_rank == 0:  # first, so that a taken port or a bad key fails at once
            _check_tls(settings)
            listener = stack.enter_context(_bind(*address))
            for spec, own in zip(specs, options, strict=True):
                with _about(spec, specs):
                    check_listed(spec, own)
        # A lone model needs no budget, and JAX must not start before the hosts have met.
        fleet = Fleet([], min(map(_budget_bytes, options)) if len(specs) > 1 else 0, settings)
        # Each sleeps before the next starts, so that all get their full share. The first stays up.
        for spec in reversed(specs):
            if fleet.models:
                asyncio.run(fleet.evict(fleet.models[0]))
            with _about(spec, specs):
                # A follower never returns. A sleep waits for XLA, and so would the next request.
                warm_up = spec.settings.warm_up, not sleeps_by_itself
                engine = start_engine(spec.source, spec.engine_keywords, *warm_up)
                stack.callback(engine.close)
                adapters = load_listed(engine.adapters, spec.adapters)
            fleet.models.insert(0, Model(spec.names, engine, spec.settings, adapters))
        _listen(listener, *address)
        gc.freeze()  # or a full collection would walk the traced programs between two steps
        if engine.background_warm_up:
            engine.background_warm_up.add_done_callback(lambda _: gc.freeze())
        # uvicorn raises the signal again once it has drained, which would skip the clean-up.
        signal.signal(signal.SIGTERM, lambda *_: None)
        _Server(fleet, settings).run([listener])


def _read_options(specs: Sequence[ModelSpec]) -> list[EngineOptions]:
    """Checks those of every model, before the first takes minutes to load."""
    options = []
    for spec in specs:
        with _about(spec, specs):
            options.append(EngineOptions.from_keywords(spec.engine_keywords, warns=False))
    if len(specs) > 1 and any(x.nnodes > 1 for x in options):
        raise InvalidArgumentError("with --nnodes, a server takes one model")
    if len(specs) > 1 and any(x.distributed_executor_backend == "ray" for x in options):
        raise InvalidArgumentError(
            "with --distributed-executor-backend ray, a server takes one model, since Ray "
            "reserves a replica's GPUs even while it sleeps"
        )
    return options


def _about(spec: ModelSpec, specs: Sequence[ModelSpec]) -> AbstractContextManager[None]:
    """Errors and the log name the model, unless it is the only one."""
    return about_model(spec.names[0] if len(specs) > 1 else "")


def _tls(settings: Settings) -> dict[str, Any]:
    given = {name: x for name, x in vars(settings).items() if name.startswith("ssl_")}
    return {name: value for name, value in given.items() if value}


def _check_tls(settings: Settings) -> None:
    """uvicorn reads the files only once the models are loaded."""
    if not (given := _tls(settings)):
        return
    if not settings.ssl_certfile:
        raise InvalidArgumentError("TLS needs --ssl-certfile")
    try:
        uvicorn.Config(FastAPI(), log_config=None, ws="none", **given).load()
    except (OSError, ValueError) as error:
        flags = ", ".join(f"--{name.replace('_', '-')} {x}" for name, x in given.items())
        raise InvalidArgumentError(f"cannot set up TLS from {flags}: {error}") from None


def _budget_bytes(options: EngineOptions) -> int:
    devices = options.choose_devices().local
    is_gpu = devices[0].platform == "gpu"
    return GpuMemory(*devices).allocatable_bytes() if is_gpu else available_host_bytes()


class _Server(uvicorn.Server):
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        config = uvicorn.Config(
            make_app(fleet, settings),
            log_config=None,
            # At "info" it would only repeat what we log.
            log_level=settings.uvicorn_log_level.replace("info", "warning"),
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            # Longer than clients keep an idle connection, or one could close just as it is reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + _ABORT_GRACE_S,
            **_tls(settings),
        )
        super().__init__(config)
        self._fleet, self._settings = fleet, settings
        self._chores: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        chores = [self._exit_after_stall()]
        if not self._settings.disable_log_stats:
            chores.append(log_periodically(self._fleet))
        if seconds := self._settings.idle_sleep_seconds:
            chores.append(self._fleet.sleep_idle_models(seconds))
        self._chores = list(map(asyncio.create_task, chores))
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            scheme, host = "http" + "s" * self.config.is_ssl, f"[{host}]" if ":" in host else host
            logger.info("serving on %s://%s:%d", scheme, host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("finishing requests, for at most %g s", self._settings.shutdown_timeout)
        self._chores += map(asyncio.create_task, map(self._abort_late_requests, self._fleet.models))
        await super().shutdown(sockets)
        if self.force_exit and self.server_state.tasks:  # a second Ctrl-C; let their aborts go out
            await asyncio.wait(self.server_state.tasks, timeout=_ABORT_GRACE_S)
        if not self._fleet.is_healthy():
            exit_now(1)

    async def _abort_late_requests(self, model: Model) -> None:
        """Nobody can resume a paused model any more, so its requests are late already."""
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while time.monotonic() < deadline and not (self.force_exit or model.is_paused):
            await asyncio.sleep(0.1)
        calls = OperatorCalls(self._fleet)
        with suppress(JaxLLMError):
            await calls.start_sleep(model, 0, "abort")
            if model.is_paused:  # or a request that is still being read would wait in it
                await calls.start_resume(model)
                await calls.start_sleep(model, 0, "abort")

    async def _exit_after_stall(self) -> None:
        while self._fleet.is_healthy():
            await asyncio.sleep(0.2)
        stopped = (x for x in self._fleet.models if x.engine.snapshot().health != "running")
        names = ", ".join(model.names[0] for model in stopped)
        logger.error(
            "%s: an engine has stopped, so the server exits in %g s", names, _STALL_GRACE_S
        )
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
