"""What decides a compiled program beside its function: source, versions, devices and settings."""

import hashlib
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np

import pallas_kernels
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.memory import cuda_driver

_SOURCE_FOLDERS = [Path(__file__).parents[1], Path(pallas_kernels.__file__).parent]
_DISTRIBUTION = re.compile(r"(jax|nvidia|cuda|flax|ml_dtypes).*\.dist-info")
_VARIABLE = re.compile(r"XLA_|MOSAIC_|TRITON_|FLAX_|TF_|NVIDIA_TF32|CUDA_(ROOT|HOME)|_JAXLLM_")
_HARMLESS_SETTING = re.compile(r"(compilation|persistent)_cache|_log_|logging")


def _source_stamps() -> list[tuple[Path, int, int]]:
    paths = sorted(path for folder in _SOURCE_FOLDERS for path in folder.rglob("*.py"))
    with suppress(OSError):
        return [(path, (x := path.stat()).st_mtime_ns, x.st_size) for path in paths]
    return []


_STAMPS_AT_IMPORT = _source_stamps()


def runs_source_on_disk() -> bool:
    """False after an edit or an upgrade, or where jaxllm runs from an archive."""
    return bool(_STAMPS_AT_IMPORT) and _source_stamps() == _STAMPS_AT_IMPORT


def describe_process(devices: Devices) -> list[Any]:
    """What stays the same for as long as the process runs."""
    client, attributes = devices.local[0].client, ("compute_capability", "core_count")
    return [
        _source_digest(),
        (sys.version, jax.__version__, jax.lib.__version__, flax.__version__, np.__version__),
        _distributions(),
        (client.platform, client.platform_version, client.process_index()),
        [
            (x.id, x.process_index, x.device_kind, *(getattr(x, name, None) for name in attributes))
            for x in devices.mesh.devices.flat
        ],
        _driver() if client.platform == "gpu" else _processor(),
        sorted((name, value) for name, value in os.environ.items() if _VARIABLE.match(name)),
    ]


def describe_settings() -> list[Any]:
    """JAX's settings, as a trace on this thread would see them now."""
    with default_jax_settings():
        return sorted(x for x in jax.config.values.items() if not _HARMLESS_SETTING.search(x[0]))


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path, *_ in _STAMPS_AT_IMPORT:
        digest.update(f"{path.parent.name}/{path.name}".encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _distributions() -> list[str]:
    """These names hold the versions of JAX's plugins and NVIDIA's libraries."""
    names: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            names.update(filter(_DISTRIBUTION.fullmatch, os.listdir(folder)))
    return sorted(names)


def _driver() -> tuple[Any, ...]:
    return cuda_driver.newest_cuda(), _lines("/proc/driver/nvidia/version", "NVRM")


def _processor() -> tuple[Any, ...]:
    """XLA compiles for its instructions, and divides loops among its cores."""
    features = _lines("/proc/cpuinfo", "model name", "flags", "Features", "CPU part")
    return platform.machine(), platform.release(), os.cpu_count(), features


def _lines(path: str, *starts: str) -> list[str]:
    with suppress(OSError):
        return sorted({x for x in Path(path).read_text().splitlines() if x.startswith(starts)})
    return []
