"""Replicas in the caller's process, which take a trainer's arrays from device to device."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import LoadedAdapter, Request, Sink
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.tensors import StoredTensor
from jaxllm.replicas.backends.adapters import with_own_adapters
from jaxllm.replicas.backends.placement import share_out
from jaxllm.replicas.engine import Launch, ReplicaEngine
from jaxllm.replicas.replica import LOSSES, Backend, Command, P, Replica, T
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
        self._replicas: list[ThreadReplica] = []

    def start(self, index: int, launch: Launch) -> Replica:
        mesh = Mesh(np.array(self._groups[index]), (AXIS,))
        options = replace(launch.options, mesh=mesh, tensor_parallel_size=None)
        self._replicas.append(ThreadReplica(index, ReplicaEngine(launch._replace(options=options))))
        return self._replicas[-1]

    def sharing(
        self, tensors: Sequence[StoredTensor]
    ) -> AbstractContextManager[list[StoredTensor]]:
        return nullcontext(list(tensors))

    def keep_adapter(self, adapter: Adapter) -> LoadedAdapter:
        """Each replica copies the adapter now, since none starts later."""
        arrays = (array for x in adapter.matrices.values() for array in x.arrays)
        if len(self._groups[0]) > 1 and any(map(_is_sharded_here, arrays)):
            # One replica's gathers could cross the collectives of another's step.
            adapter = adapter.on_host()
        copies = {}
        for replica in self._replicas:
            with suppress(*LOSSES):  # it will get no request
                if not replica.failure:
                    copies[replica.index] = replica.engine.adapters.read(adapter)
        return LoadedAdapter(adapter.digest, copies)

    def close(self) -> None:
        self._replicas.clear()


def _is_sharded_here(array: np.ndarray | jax.Array) -> bool:
    if not isinstance(array, jax.Array):
        return False
    return array.is_fully_addressable and not array.is_fully_replicated


class ThreadReplica(Replica):
    def __init__(self, index: int, engine: ReplicaEngine) -> None:
        self.engine, self.started, self.ended = engine, running_future(), running_future()
        self.inputs: InputProcessor | None = None
        self.started.set_result(engine.identity)
        self.index, self._is_closing = index, False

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
        own = with_own_adapters(requests, lambda x: x.content.get(self.index))
        return self.engine.submit(own, sink)

    def snapshot(self) -> EngineSnapshot:
        return self.engine.snapshot()

    def progress(self) -> dict[Hashable, int]:
        return self.engine.progress()

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            closed = in_thread("jaxllm-closing", self.engine.close)
            closed.add_done_callback(lambda _: self.ended.set_result(None))
