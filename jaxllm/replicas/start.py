"""Starts a set of replicas, and checks that they are alike."""

import os
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace

from jaxllm._reporting import logger
from jaxllm.engine.handle import EngineInfo
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import CheckpointError, EngineError, JaxLLMError
from jaxllm.media.fetching import Fetcher
from jaxllm.replicas.backends.processes import Processes
from jaxllm.replicas.backends.threads import Threads
from jaxllm.replicas.engine import Identity, Launch, ReplicaEngine
from jaxllm.replicas.handle import ReplicaSet, close_all
from jaxllm.replicas.replica import LOSSES, Backend, Replica
from jaxllm.sleep import notebook


def start_replicas(
    model: str | os.PathLike[str],
    options: EngineOptions,
    warms_up: bool | None,
    in_background: bool,
) -> ReplicaSet:
    notebook.make_way()
    backend, replicas = _choose_backend(options), list[Replica]()
    own = replace(options, data_parallel_size=1, distributed_executor_backend=None)
    first = Launch(model, own, warms_up, in_background)
    launch = first._replace(options=replace(own, use_tqdm_on_load=False))  # one bar is enough
    try:
        for index in range(options.data_parallel_size):
            replicas.append(backend.start(index, launch if index else first))
        info = _common_info(_wait_for(replicas))
        description = replicas[0].call(ReplicaEngine.describe).result()
        inputs = description.input_processor(info.capacity.max_model_len)
        # Files are read in this process, where a path may lead elsewhere than on a replica's host.
        places = options.allowed_local_media_path, options.allowed_media_domains
        inputs.media.fetcher = Fetcher(*places)
        for replica in replicas:
            replica.inputs = inputs
        if warms_up is not False and inputs.grammars:
            inputs.grammars.warm_up()
        engine = ReplicaSet(backend, launch, replicas, info, inputs, description.naming)
    except BaseException:
        close_all(backend, replicas)
        raise
    notebook.note_cell(engine)
    logger.info("%d replicas are ready, each on %s", len(replicas), info.devices)
    return engine


def _choose_backend(options: EngineOptions) -> Backend:
    name = options.distributed_executor_backend or ("mp" if options.mesh is None else "uni")
    if name != "ray":
        return Processes(options) if name == "mp" else Threads(options)
    try:
        from jaxllm.replicas.backends.ray_actors import RayActors
    except ModuleNotFoundError as error:
        advice = "distributed_executor_backend='ray' needs it: pip install ray"
        raise JaxLLMError(f"{error.name} is missing. {advice}") from None
    return RayActors(options)


def _wait_for(replicas: list[Replica]) -> list[Identity]:
    """Raises the first error, as its engine gave it."""
    done, _ = wait([replica.started for replica in replicas], return_when=FIRST_EXCEPTION)
    for index, replica in enumerate(replicas):
        if error := replica.started in done and replica.started.exception():
            if isinstance(error, LOSSES):
                raise EngineError(f"replica {index} was lost while it started: {error}")
            raise error
    return [replica.started.result() for replica in replicas]


def _common_info(identities: list[Identity]) -> EngineInfo:
    first = identities[0]
    for index, other in enumerate(identities):
        other.require_same_platform(first, index)
        differences = {
            "weights": other.fingerprint != first.fingerprint,
            "config or tokenizer": other.model_hash != first.model_hash,
            "dtype": other.info.dtype != first.info.dtype,
        }
        for name in filter(differences.get, differences):
            raise CheckpointError(f"replicas 0 and {index} do not have the same {name}")
    smallest = min(identities, key=lambda x: x.info.capacity.max_model_len)
    return smallest.info._replace(num_replicas=len(identities))
