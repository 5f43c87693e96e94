"""What an engine would find on this machine's devices.

Another process looks, because a backend that cannot start may abort or hang.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field

import jax
import jax.numpy as jnp

from jaxllm._reporting import format_bytes
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.memory import usable_bytes
from jaxllm.errors import EngineError
from jaxllm.runtime.memory.allocator import PREALLOCATE
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.topology import SEE_DOCTOR
from pallas_kernels.backend import choose_backend

_TIMEOUT_S = 120
_MAX_LOG_LINES = 6


@dataclass
class Survey:
    """Its fields, apart from `devices`, describe the device that an engine takes by default."""

    devices: list[str] = field(default_factory=list)  # none, if JAX could not start
    is_gpu: bool = False
    kernels: str = ""
    has_kernels: bool = False
    kernel_obstacle: str = ""
    is_portable: bool = False
    can_release: bool = False
    is_integrated: bool = False
    usable_bytes: int = 0
    allocatable_bytes: int = 0
    free_bytes: int = 0
    total_bytes: int = 0
    log: list[str] = field(default_factory=list)  # the end of what JAX said


def survey_in_subprocess() -> Survey:
    own = {PREALLOCATE: "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as m; m._print_survey()"],
            env=os.environ | own,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Survey(log=[f"JAX did not answer within {_TIMEOUT_S} s"])
    log = _without_tracebacks(done.stderr)[-_MAX_LOG_LINES:]
    if done.returncode:
        return Survey(log=log or [f"the process ended with status {done.returncode}"])
    return Survey(**json.loads(done.stdout.splitlines()[-1]) | {"log": log})


def survey_here() -> Survey:
    options = EngineOptions()
    [device] = options.choose_devices().local
    backend = choose_backend(device, jnp.bfloat16)
    survey = Survey(
        devices=list(map(_describe, jax.local_devices())),
        is_gpu=device.platform == "gpu",
        kernels=str(backend),
        has_kernels=backend.mosaic,
        kernel_obstacle=backend.reason,
        is_portable=backend.portable,
    )
    if survey.is_gpu:
        gpu = GpuMemory(device)
        survey.can_release, survey.is_integrated = gpu.can_release, gpu.is_integrated
        survey.usable_bytes = usable_bytes(options, gpu, 1).share
        survey.allocatable_bytes = gpu.allocatable_bytes()
        survey.free_bytes, survey.total_bytes = gpu.free_and_total_bytes()
    return survey


def _print_survey() -> None:
    try:
        print(json.dumps(asdict(survey_here())))
    except EngineError as error:  # without its pointer to this command
        sys.exit(str(error).removesuffix(SEE_DOCTOR))


def _describe(device: jax.Device) -> str:
    if device.platform != "gpu":
        return str(device.device_kind)
    free, total = map(format_bytes, GpuMemory(device).free_and_total_bytes())
    capability = f"compute capability {device.compute_capability}"
    return f"{device.device_kind}, {capability}, {free} free of {total}"


def _without_tracebacks(log: str) -> list[str]:
    scaffolding = (" ", "Traceback ", "During handling ", "The above exception ")
    return [line for line in log.splitlines() if line and not line.startswith(scaffolding)]
