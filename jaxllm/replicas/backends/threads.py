"""Replicas in the caller's process, which take a trainer's arrays from device to device."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import Request, Sink
from jaxllm.files.source import StoredTensor
from jaxllm.replicas.backends.placement import share_out
from jaxllm.replicas.engine import Launch, ReplicaEngine
from jaxllm.replicas.replica import Backend, Command, P, Replica, T
from jaxllm.runtime.devices import AXIS
from jaxllm.runtime.threads import in_thread, running_future
from jaxllm.runtime.topology import start_jax


class Threads(Backend):
    can_restart = False  # only a stall loses a thread, and then its device may be hung
    shares_devices_with_caller = True

    def __init__(self, options: EngineOptions) -> None:
        start_jax()
        mesh, size, count = options.mesh, options.tensor_parallel_size, options.data_parallel_size
        devices = jax.local_devices() if mesh is None else mesh.local_devices
        size = size or (1 if mesh is None else max(1, len(devices) // count))
        advice = "Use fewer replicas"
        if jax.default_backend() == "cpu":
            advice = f"To try it on a CPU, set JAX_NUM_CPU_DEVICES={count * size}"
        owner = "this process" if mesh is None else "the mesh"
        self._groups = share_out(devices, size, options, owner, advice)

    def start(self, index: int, launch: Launch) -> Replica:
        mesh = Mesh(np.array(self._groups[index]), (AXIS,))
        options = replace(launch.options, mesh=mesh, tensor_parallel_size=None)
        return ThreadReplica(ReplicaEngine(launch._replace(options=options)))

    def sharing(
        self, tensors: Sequence[StoredTensor]
    ) -> AbstractContextManager[list[StoredTensor]]:
        return nullcontext(list(tensors))

    def close(self) -> None:
        pass


class ThreadReplica(Replica):
    def __init__(self, engine: ReplicaEngine) -> None:
        self.engine, self.started, self.ended = engine, running_future(), running_future()
        self.inputs: InputProcessor | None = None
        self.started.set_result(engine.identity)
        self._is_closing = False

    @property
    def is_placed(self) -> bool:
        return True

    @property
    def failure(self) -> str | None:
        health = self.engine.snapshot().health
        return None if health == "running" else f"its engine has {health}"

    def call(self, command: Command[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        try:
            return command(self.engine, *arguments, **keywords)
        except Exception as error:
            (refused := running_future()).set_exception(error)
            return refused

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]:
        return self.engine.submit(requests, sink)

    def snapshot(self) -> EngineSnapshot:
        return self.engine.snapshot()

    def progress(self) -> dict[Hashable, int]:
        return self.engine.progress()

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            closed = in_thread("jaxllm-closing", self.engine.close)
            closed.add_done_callback(lambda _: self.ended.set_result(None))
