"""The processes find each other, and then start `jax.distributed`.

Their own connections come first: JAX answers a wrong address or count by aborting the process.
"""

import ipaddress
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

import jax

from jaxllm._reporting import logger
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.runtime.hosts.channel import Channel
from jaxllm.runtime.hosts.team import Team

JOIN_TIMEOUT_S = 600
_GREETING, _GREETING_S = "jaxllm", 5
_RETRY_S, _LEAVING_S = 0.2, 2.0
_MIN_SILENCE_S = 5.0


def join(host: str, port: int, rank: int, size: int, step_timeout_s: float) -> Team:
    """Process 0 listens at the address."""
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        interface = _interface(host, family, str(address[0]))
        if rank:
            channels = {0: _connect(host, port, [_GREETING, rank, size], deadline)}
        else:
            with socket.create_server((interface, port), family=family) as listener:
                channels = _accept(listener, size, deadline)
    except (OSError, UnicodeError) as error:
        raise EngineError(f"cannot meet the others at {host!r}, port {port}: {error}") from None
    silence_s = max(step_timeout_s, _MIN_SILENCE_S) if step_timeout_s else None
    team = Team(rank, size, channels, silence_s)
    if rank:  # at once, since JAX aborts a follower that outlives process 0
        team.on_failure = lambda: logger.error("%s", team.failure)
    jax_port = team.from_leader("JAX's port", 0 if rank else _free_port(interface, family))
    # Otherwise JAX aborts this process when another dies, and keeps SIGTERM to itself.
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_enable_preemption_service", False)
    # The leader and its followers trace from different call stacks. With those in it, a program
    # has another fingerprint in each, and on JAX 0.12 their collectives never meet.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            _with_port(host, jax_port),
            size,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_with_port(interface, jax_port),
        )
    except RuntimeError as error:
        team.fail(f"process {rank} could not start jax.distributed: {error}")
        raise EngineError(
            f"with nnodes={size}, the engine must be the first in its process to use JAX ({error})"
        ) from None
    return team


def abandon_start(team: Team, error: BaseException) -> None:
    """Tells the other processes why this one could not start."""
    team.on_failure = lambda: None
    team.fail(f"process {team.rank} could not start: {str(error) or repr(error)}")
    if team.rank:
        jax.distributed.shutdown()  # while process 0 still runs JAX's coordinator
    elif team.leads_others:
        time.sleep(_LEAVING_S)  # or JAX would abort a follower that is about to say the same


def _interface(host: str, family: int, resolved: str) -> str:
    """All interfaces, unless the user named loopback. A host's own name often resolves to that."""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return resolved
    return "::" if family == socket.AF_INET6 else "0.0.0.0"


def _accept(listener: socket.socket, size: int, deadline: float) -> dict[int, Channel]:
    logger.info("waiting on port %d for %d more of %d", listener.getsockname()[1], size - 1, size)
    channels: dict[int, Channel] = {}
    with ExitStack() as on_error:
        while missing := sorted(set(range(1, size)) - channels.keys()):
            listener.settimeout(max(_RETRY_S, deadline - time.monotonic()))
            try:
                channel = Channel(listener.accept()[0])
            except TimeoutError:
                raise TimeoutError(f"{missing} did not come within {JOIN_TIMEOUT_S} s") from None
            on_error.callback(channel.close)
            if rank := _admit(channel, size, missing):
                channels[rank] = channel
            else:
                channel.close()
        on_error.pop_all()
    return channels


def _admit(channel: Channel, size: int, missing: list[int]) -> int | None:
    """The peer's rank. None for a process that is started wrongly, or for a probe."""
    with suppress(OSError):
        match channel.receive(_GREETING_S):
            case [word, int(rank), int(their_size)] if word == _GREETING:
                refusal = None
                if their_size != size:
                    refusal = f"nnodes is {size} on process 0, but {their_size} here"
                elif rank not in missing:
                    refusal = f"another process has node_rank={rank}"
                channel.send([_GREETING, refusal])
                return None if refusal else rank
    return None


def _connect(host: str, port: int, greeting: list[Any], deadline: float) -> Channel:
    logger.info("joining process 0 at %s", _with_port(host, port))
    while True:
        try:
            channel = Channel(socket.create_connection((host, port), _GREETING_S))
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer within {JOIN_TIMEOUT_S} s ({error})") from None
            time.sleep(_RETRY_S)
    with ExitStack() as on_error:
        on_error.callback(channel.close)
        channel.send(greeting)
        _, refusal = channel.receive(max(_GREETING_S, deadline - time.monotonic()))
        if refusal:
            raise InvalidArgumentError(refusal)
        on_error.pop_all()
    return channel


def _free_port(interface: str, family: int) -> int:
    with socket.create_server((interface, 0), family=family) as probe:
        return probe.getsockname()[1]


def _with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
