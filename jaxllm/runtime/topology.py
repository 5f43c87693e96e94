"""Starts JAX, and chooses an engine's devices."""

import jax
from jax.sharding import Mesh

from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.forks import refuse_forked_process
from jaxllm.runtime.memory.allocator import yield_memory_fraction

SEE_DOCTOR = ". See `jaxllm doctor`"


def start_jax() -> None:
    refuse_forked_process()
    yield_memory_fraction()
    try:
        jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # the second, if JAX_PLATFORMS leaves none
        reason = str(error) or f"it has no {jax.config.values['jax_platforms']} device"
        raise EngineError(f"JAX could not start: {reason}{SEE_DOCTOR}") from error


def choose_devices(size: int | None, mesh: Mesh | None, num_hosts: int) -> Devices:
    """Given a mesh, a process uses only its own devices in it."""
    start_jax()
    if mesh is not None:
        own = mesh.local_devices
        return Devices(_first(size or max(1, len(own)), own, "the mesh"))
    if num_hosts == 1:
        return Devices(_first(size or 1, jax.local_devices(), "this process"))
    count, chosen = (size or 0) // num_hosts, []
    for rank in range(num_hosts):
        own = [device for device in jax.devices() if device.process_index == rank]
        chosen += _first(count, own, f"process {rank}")
    return Devices(chosen)


def _first(count: int, devices: list[jax.Device], owner: str) -> list[jax.Device]:
    if count <= len(devices):
        return devices[:count]
    advice = "For those of other hosts, see nnodes"
    if jax.default_backend() == "cpu":
        advice = f"To try it on a CPU, set JAX_NUM_CPU_DEVICES={count}"
    raise InvalidArgumentError(
        f"tensor_parallel_size needs {count} devices of {owner}, which has {len(devices)}. {advice}"
    )
