"""Replicas in the actors of a Ray cluster, which places them, carries calls and notices deaths."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.speculative_config import read_speculative_config
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.files.tensors import StoredTensor
from jaxllm.replicas.backends.host import Host
from jaxllm.replicas.backends.remote import Link, RemoteReplica, host_bytes
from jaxllm.replicas.backends.wire import Message
from jaxllm.replicas.engine import Launch
from jaxllm.replicas.replica import Backend, Replica

_PLACEMENT_TIMEOUT_S = 120
_POLL_S = 1.0
_PATH_OPTIONS = ("tokenizer", "chat_template", "generation_config")


class RayActors(Backend):
    """The actors and their placement group belong to this process, so Ray ends them with it."""

    can_restart, shares_devices_with_caller = True, False

    def __init__(self, options: EngineOptions) -> None:
        _connect()
        self._folder = os.getcwd()
        size, count = options.tensor_parallel_size or 1, options.data_parallel_size
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._bundle: dict[str, float] = {"CPU": 1}
        self._settings: dict[str, Any] = {}
        if any(node.get("GPU") for node in nodes):
            self._bundle["GPU"] = size
        else:
            logger.warning("the Ray cluster has no GPU, so the replicas run on CPUs")
            self._settings = {"jax_platforms": "cpu", "jax_num_cpu_devices": size}
        room = sum(int(min(x.get(k, 0) // n for k, n in self._bundle.items())) for x in nodes)
        needs = " and ".join(f"{number:g} {name}" for name, number in self._bundle.items())
        if room < count:
            raise InvalidArgumentError(
                f"data_parallel_size={count} needs {needs} on one node for each replica, and the "
                f"Ray cluster has room for {room}"
            )
        self._group = placement_group([self._bundle] * count, strategy="SPREAD")
        try:
            if not self._group.wait(_PLACEMENT_TIMEOUT_S):
                raise EngineError(
                    f"Ray did not free {needs} for each of {count} replicas within "
                    f"{_PLACEMENT_TIMEOUT_S} s; see `ray status`"
                )
        except BaseException:
            self.close()
            raise

    def start(self, index: int, launch: Launch) -> Replica:
        options = {
            "num_cpus": 1,
            "num_gpus": self._bundle.get("GPU", 0),
            "max_concurrency": 2,  # one call brings commands while another waits for a batch
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index),
        }
        return RemoteReplica(
            index, ActorLink(options), self._with_absolute_paths(launch), self._settings
        )

    @contextmanager
    def sharing(self, tensors: Sequence[StoredTensor]) -> Iterator[list[StoredTensor]]:
        """The object store sends each tensor to a node once, and its replicas read it in place."""
        shared = []
        try:
            for tensor in tensors:
                read = partial(_read_rows, ray.put(host_bytes(tensor)), tensor.shape, tensor.dtype)
                shared.append(replace(tensor, read=read, reads_in_parts=True, on_device=False))
            yield shared
        finally:
            shared.clear()

    def close(self) -> None:
        if ray.is_initialized():
            remove_placement_group(self._group)

    def _with_absolute_paths(self, launch: Launch) -> Launch:
        """An actor has another working directory, so what names a file here becomes absolute."""

        def absolute(name: Any) -> Any:
            is_name = isinstance(name, str | os.PathLike) and name not in ("", "auto", "vllm")
            return path if is_name and os.path.exists(path := Path(self._folder, name)) else name

        options = launch.options
        paths = {name: absolute(getattr(options, name)) for name in _PATH_OPTIONS}
        if (config := options.speculative_config) and read_speculative_config(config).model:
            paths["speculative_config"] = {**config, "model": absolute(config["model"])}
        return launch._replace(model=absolute(launch.model), options=replace(options, **paths))


class ActorLink(Link):
    """Ray's calls would connect again, or start a cluster, after `ray.shutdown()`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.is_placed, self._is_killed = options, False, False
        self.actor: Any = None

    def open(self, setup: bytes) -> None:
        self._require_alive()
        self.actor = ray.remote(Host).options(**self._options).remote(setup)

    def send(self, calls: list[Message]) -> None:
        """It waits for each, since an actor with threads may take calls in any order."""
        self._require_alive()
        self._get(self.actor.handle.remote(calls))

    def receive(self) -> bytes:
        self._require_alive()
        batch, self.is_placed = self._get(self.actor.next_batch.remote()), True
        return batch

    def kill(self) -> None:
        self._is_killed = True

    def wait(self) -> None:
        """Ray gives the bundle to the next actor only when this one has gone."""
        if self.actor and ray.is_initialized():
            with suppress(RayError):
                ray.kill(self.actor)

    def _get(self, reference: Any) -> Any:
        while not ray.wait([reference], timeout=_POLL_S)[0]:
            self._require_alive()
        try:
            return ray.get(reference)
        except RayError as error:
            raise EOFError(f"Ray says: {' '.join(str(error).split())}") from None

    def _require_alive(self) -> None:
        if self._is_killed or not ray.is_initialized():
            raise EOFError("its actor was ended" if self._is_killed else "Ray was shut down")


def _connect() -> None:
    """It never starts a cluster, whose ports would run any code that reaches them."""
    if not ray.is_initialized():
        try:
            ray.init(address="auto")
        except ConnectionError as error:
            advice = "Call ray.init() first, or set RAY_ADDRESS"
            raise EngineError(f"there is no Ray cluster to connect to. {advice}") from error


def _read_rows(reference: Any, shape: tuple[int, ...], dtype: np.dtype, rows: slice) -> np.ndarray:
    values = ray.get(reference).view(dtype).reshape(shape)
    return values[rows] if shape else values
