"""Replicas in child processes of this one. Each has its own GIL, and sees only its own GPUs."""

import importlib.util
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any

import jax
import numpy as np

from jaxllm.engine.options import EngineOptions
from jaxllm.errors import EngineError
from jaxllm.files.tensors import StoredTensor
from jaxllm.replicas.backends import child
from jaxllm.replicas.backends.placement import share_out
from jaxllm.replicas.backends.remote import Link, RemoteReplica, host_bytes
from jaxllm.replicas.backends.wire import Message
from jaxllm.replicas.engine import Launch
from jaxllm.replicas.replica import Backend, Replica
from jaxllm.runtime.memory.cuda_driver import count_gpus
from jaxllm.runtime.memory.moves import require_host_memory

_EXIT_S = 0.5
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# A program may have set these with `jax.config.update`, which a child would not inherit.
_JAX_SETTINGS = (
    "jax_platforms",
    "jax_enable_compilation_cache",
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
)


class Processes(Backend):
    can_restart, shares_devices_with_caller = True, False

    def __init__(self, options: EngineOptions) -> None:
        """A restart gets the same surroundings, whatever the caller has changed by then."""
        size = options.tensor_parallel_size or 1
        self._settings = {name: jax.config.values[name] for name in _JAX_SETTINGS}
        if self._settings["jax_compilation_cache_dir"] is None:  # each then chooses as we would
            del self._settings["jax_persistent_cache_min_compile_time_secs"]
        self._environments = [dict(os.environ)] * options.data_parallel_size
        if gpus := _visible_gpus():
            advice = "For those of other machines, use distributed_executor_backend='ray'"
            groups = share_out(gpus, size, options, "this machine", advice)
            self._environments = [os.environ | {_VISIBLE: ",".join(x)} for x in groups]
        else:
            self._settings["jax_num_cpu_devices"] = size
        self._folder, self._import_path = os.getcwd(), list(sys.path)
        self._update_file = _anonymous_file()

    def start(self, index: int, launch: Launch) -> Replica:
        options = {"env": self._environments[index], "cwd": self._folder}
        link = ProcessLink(options, self._import_path, self._update_file.fileno())
        return RemoteReplica(index, link, launch, self._settings)

    @contextmanager
    def sharing(self, tensors: Sequence[StoredTensor]) -> Iterator[list[StoredTensor]]:
        """The host holds an update once, in a file in memory that every replica has open."""
        require_host_memory(sum(x.num_bytes for x in tensors), "sending an update to the replicas")
        shared, file = [], self._update_file
        try:
            file.seek(0)
            for tensor in tensors:
                read = partial(_read_rows, file.fileno(), file.tell(), tensor.shape, tensor.dtype)
                shared.append(replace(tensor, read=read, reads_in_parts=True, on_device=False))
                file.write(host_bytes(tensor).data)
            file.flush()
            yield shared
        finally:
            with suppress(ValueError):  # the engine has closed
                file.truncate(0)

    def close(self) -> None:
        self._update_file.close()


class ProcessLink(Link):
    """A pair of sockets has no address, so no other user or host can send what is unpickled."""

    is_placed = True

    def __init__(self, options: dict[str, Any], import_path: list[str], update_file: int) -> None:
        self._options, self._import_path, self._update_file = options, import_path, update_file
        self.process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._is_killed = False

    def open(self, setup: bytes) -> None:
        """Linux kills the child when this thread ends, so it must be one that outlasts it."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            for end in (self._socket, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self._connection = Connection(os.dup(self._socket.fileno()))
            self.process = subprocess.Popen(
                [sys.executable, "-P", child.__file__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), self._update_file),
                start_new_session=True,  # so that Ctrl-C reaches only the caller
                **self._options,
            )
        if self._is_killed:
            self.kill()
        self._use(self._connection.send, (self._import_path, setup))

    def send(self, calls: list[Message]) -> None:
        self._use(self._connection.send, calls)

    def receive(self) -> bytes:
        return self._use(self._connection.recv_bytes)

    def kill(self) -> None:
        self._is_killed = True
        if self.process:
            self.process.kill()
        if self._socket:
            with suppress(OSError):  # a process that hangs in a driver may not die at once
                self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        if self.process:
            self.process.wait()
        if self._socket:
            self._socket.close()

    def _use(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except (EOFError, OSError):
            raise EOFError(self._describe_end()) from None

    def _describe_end(self) -> str:
        with suppress(subprocess.TimeoutExpired):  # giving a GPU's memory back can take longer
            assert self.process is not None
            if (status := self.process.wait(_EXIT_S)) < 0:
                return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
            return f"its process ended with status {status}"
        return "its process is ending"


def _visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them. Asking JAX would take memory on each of them."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return []
    plugins = importlib.util.find_spec("jax_plugins")
    found = pkgutil.iter_modules(plugins.submodule_search_locations or ()) if plugins else ()
    count = count_gpus() if any("cuda" in module.name for module in found) else 0
    names = os.environ[_VISIBLE].split(",") if os.environ.get(_VISIBLE) else map(str, range(count))
    return [name.strip() for name in names][:count]


def _anonymous_file() -> IO[bytes]:
    """Unlike one in /dev/shm, it has no name, no container limits it, and a crash leaves none."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxllm-update"), "w+b")
    return tempfile.TemporaryFile()


def _read_rows(
    descriptor: int, offset: int, shape: tuple[int, ...], dtype: np.dtype, rows: slice
) -> np.ndarray:
    """All processes share the file's position, so it is not used."""
    start, stop, _ = rows.indices(shape[0] if shape else 1)
    values = np.empty((stop - start, *shape[1:]), dtype)
    rest, offset = values.reshape(-1).view(np.uint8), offset + start * values.strides[0]
    while rest.size:
        if not (count := os.preadv(descriptor, [rest.data], offset)):
            raise EngineError("the update was withdrawn while it was read")
        rest, offset = rest[count:], offset + count
    return values if shape else values.reshape(())
