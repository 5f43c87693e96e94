"""Chooses an engine's devices, and checks that its processes were started alike."""

import hashlib
import json
from dataclasses import fields
from importlib import import_module

import jax

from jaxllm.engine.options import EngineOptions
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.forks import refuse_forked_process
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.memory.allocator import yield_memory_fraction

SEE_DOCTOR = ". See `jaxllm doctor`"

# Followers never use these, or each has its own.
_MAY_DIFFER = frozenset(
    {"node_rank", "master_addr", "use_tqdm_on_load", "tokenizer", "chat_template", "hf_overrides"}
)


def start_jax() -> None:
    refuse_forked_process()
    yield_memory_fraction()
    try:
        jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # the second, if JAX_PLATFORMS leaves none
        reason = str(error) or f"it has no {jax.config.values['jax_platforms']} device"
        raise EngineError(f"JAX could not start: {reason}{SEE_DOCTOR}") from error


def choose_devices(options: EngineOptions) -> Devices:
    """Of a mesh, a process uses only its own."""
    start_jax()
    size, mesh = options.tensor_parallel_size, options.mesh
    if mesh is not None:
        return Devices(
            _first(size or max(1, len(mesh.local_devices)), mesh.local_devices, "the mesh")
        )
    if options.nnodes == 1:
        return Devices(_first(size or 1, jax.local_devices(), "this process"))
    count, chosen = (size or 0) // options.nnodes, []
    for rank in range(options.nnodes):
        own = [device for device in jax.devices() if device.process_index == rank]
        chosen += _first(count, own, f"process {rank}")
    return Devices(chosen)


def require_same_start(team: Team, options: EngineOptions, checkpoint: Checkpoint) -> None:
    if team.size == 1:
        return
    own = {x.name: repr(getattr(options, x.name)) for x in fields(options)}
    config = json.dumps(checkpoint.config.fields, default=str).encode()
    start = {name: value for name, value in own.items() if name not in _MAY_DIFFER} | {
        "the hash of the model's config": hashlib.sha256(config).hexdigest()[:12],
        "the device": checkpoint.device.device_kind,
        "JAX's version": jax.__version__,
        "jaxllm's version": import_module("jaxllm").__version__,
    }
    if difference := team.differences("settings", start):
        raise InvalidArgumentError(f"every process must be started alike: {difference}")


def _first(count: int, devices: list[jax.Device], owner: str) -> list[jax.Device]:
    if count <= len(devices):
        return devices[:count]
    advice = "For those of other hosts, see nnodes"
    if jax.default_backend() == "cpu":
        advice = f"To try it on a CPU, set JAX_NUM_CPU_DEVICES={count}"
    raise InvalidArgumentError(
        f"tensor_parallel_size needs {count} devices of {owner}, which has {len(devices)}. {advice}"
    )
