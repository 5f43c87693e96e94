"""Show what an engine would use on this machine, and what to change."""

import argparse
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata

import jax

from jaxllm import EngineError, __version__
from jaxllm._reporting import format_bytes
from jaxllm.cli.device_survey import Survey, survey_in_subprocess
from jaxllm.cli.serve import INSTALL_SERVER
from jaxllm.engine.compiler import enable_disk_cache
from jaxllm.sleep import cuda_driver
from jaxllm.sleep.allocator import ALLOCATOR, FRACTIONS, PREALLOCATE, chosen_allocator
from jaxllm.sleep.host_memory import available_host_bytes, cgroup_limit_bytes
from pallas_kernels.backend import MIN_MOSAIC_JAX

_CUDA_MAJORS = (13, 12)  # those that JAX has plugins for
_LOW_SHARE = 0.8  # of a GPU's memory; an engine that has it to itself takes 0.92
_HIDING_VARIABLES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "CUDA_VISIBLE_DEVICES")
_ALLOCATOR_COSTS = {
    "platform": "makes steps about a quarter slower",
    "vmm": "keeps a sleeping engine's weights on the GPU",
}


@dataclass
class _Finding:
    label: str
    value: str
    advice: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    survey = survey_in_subprocess()
    findings = list(_findings(survey))
    for finding in findings:
        print(f"{finding.label:<15}{finding.value}")
    advice = [f"- {finding.advice}" for finding in findings if finding.advice]
    print("\nTo change:" if advice else "\nNothing to change.", *advice, sep="\n", flush=True)
    if not survey.devices:
        raise EngineError("JAX could not start")


def _findings(survey: Survey) -> Iterator[_Finding]:
    python = f"Python {platform.python_version()}"
    yield _Finding("Versions", f"jaxllm {__version__}, JAX {jax.__version__}, {python}")
    yield _cuda(survey)
    for index, device in enumerate(survey.devices):
        yield _Finding(f"Device {index}", device)
    if not survey.devices:
        suspects = _settings("XLA_FLAGS", *_HIDING_VARIABLES)
        advice = "JAX could not start."
        yield _Finding("Devices", "none", advice + (f" Check {suspects}." if suspects else ""))
    for line in survey.log:
        yield _Finding("JAX said", line)
    if survey.is_gpu:
        yield _gpu_memory(survey)
    yield _allocator(survey)
    if survey.devices:
        yield _kernels(survey)
    yield from (_host_memory(survey), _compile_cache(), _server())


def _cuda(survey: Survey) -> _Finding:
    driver, plugins = cuda_driver.newest_cuda(), _cuda_plugins()
    found = [f"a driver for CUDA {driver[0]}.{driver[1]}" if driver else "no NVIDIA driver"]
    found += [f"JAX's plugin {version} for CUDA {major}" for major, version in plugins.items()]
    advice = "" if survey.is_gpu else _why_no_gpu(driver and driver[0], plugins)
    return _Finding("CUDA", "; ".join(found), advice)


def _why_no_gpu(driver_major: int | None, plugins: dict[int, str]) -> str:
    if driver_major is None:
        advice = "To use a GPU, install NVIDIA's driver, or start the container with --gpus all."
        return advice if plugins else ""
    best = next((major for major in _CUDA_MAJORS if major <= driver_major), None)
    if best is None:
        return f"JAX needs a driver for CUDA {min(_CUDA_MAJORS)} or newer. Update NVIDIA's driver."
    install = f'pip install "jax[cuda{best}]=={jax.__version__}"'
    if not plugins:
        return f"JAX has no CUDA plugin, so models run on the CPU. Run: {install}"
    if len(plugins) > 1 or max(plugins) > driver_major:
        names = " ".join(f"jax-cuda{x}-plugin jax-cuda{x}-pjrt" for x in plugins)
        need = "JAX needs one CUDA plugin, no newer than the driver"
        return f"{need}. Run: pip uninstall {names} && {install}"
    if jax.__version__ not in plugins.values():
        return f"The CUDA plugin is for another version of JAX. Run: {install}"
    suspects = _settings(*_HIDING_VARIABLES, "LD_LIBRARY_PATH", ALLOCATOR)
    return f"JAX found no GPU. Check that nvidia-smi lists one, what JAX said, and {suspects}."


def _cuda_plugins() -> dict[int, str]:
    """Their versions, by CUDA's."""
    return {
        int(match[1]): entry.dist.version
        for entry in metadata.entry_points(group="jax_plugins")
        if entry.dist and (match := re.fullmatch(r"xla_cuda(\d+)", entry.name))
    }


def _gpu_memory(survey: Survey) -> _Finding:
    share = f"{format_bytes(survey.usable_bytes)} of {format_bytes(survey.total_bytes)}"
    finding = _Finding("GPU memory", f"an engine would take up to {share}")
    if survey.free_bytes < _LOW_SHARE * survey.total_bytes:
        finding.advice = f"Other processes leave an engine only {share}; nvidia-smi lists them."
    elif survey.usable_bytes < _LOW_SHARE * survey.total_bytes:
        name = next(filter(os.environ.get, FRACTIONS), FRACTIONS[0])
        finding.advice = f"JAX limits an engine to {share}. Set {name}=0.95."
    return finding


def _allocator(survey: Survey) -> _Finding:
    name = chosen_allocator()
    if not survey.is_gpu:
        return _Finding("Allocator", f"{name}, but only a GPU uses it")
    if name != "cuda_async":
        cost = _ALLOCATOR_COSTS.get(name, "keeps a sleeping engine's memory from other processes")
        return _Finding("Allocator", name, f"Unset {ALLOCATOR}: {name} {cost}.")
    if not survey.can_release:
        advice = "Sleep cannot give memory to other processes: the driver shows no memory pool."
        return _Finding("Allocator", name, f"{advice} Try a newer driver.")
    finding = _Finding("Allocator", f"{name}; sleep gives memory back to other processes")
    if os.environ.get(PREALLOCATE) not in ("false", "False", "0"):  # as JAX reads it
        finding.advice = f"Unset {PREALLOCATE}, or JAX takes most of the GPU before it is needed."
    return finding


def _kernels(survey: Survey) -> _Finding:
    finding = _Finding("Kernels", survey.kernels)
    if survey.is_portable:
        finding.value += ", which each start checks against plain JAX"
    if survey.is_gpu and not survey.has_kernels and jax.__version_info__ < MIN_MOSAIC_JAX:
        needed = ".".join(map(str, MIN_MOSAIC_JAX))
        upgrade = f'Run: pip install "jax[cuda{max(_cuda_plugins(), default=12)}]=={needed}"'
        if sys.version_info < (3, 12):
            upgrade = "Install jaxllm again under Python 3.12 or newer."
        finding.advice = f"Before JAX {needed}, much slower plain JAX runs. {upgrade}"
    return finding


def _host_memory(survey: Survey) -> _Finding:
    available, limit = available_host_bytes(), cgroup_limit_bytes()
    within = f"under a cgroup's limit of {format_bytes(limit)}" if limit else "with no cgroup limit"
    finding = _Finding("Host memory", f"{format_bytes(available)} available, {within}")
    if available < survey.usable_bytes:
        remedy = "Raise the container's or job's memory limit, or sleep" if limit else "Sleep"
        finding.advice = (
            f"Level 1 sleep cannot hold more than {format_bytes(available)} of weights. "
            f"{remedy} at level 2 with larger models."
        )
    return finding


def _compile_cache() -> _Finding:
    label, cost = "Compile cache", "Every start compiles again."
    if not jax.config.values["jax_enable_compilation_cache"]:
        return _Finding(label, "off", f"{cost} Unset JAX_ENABLE_COMPILATION_CACHE.")
    enable_disk_cache()
    advice = f"{cost} Set JAX_COMPILATION_CACHE_DIR to a folder that you can write to."
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return _Finding(label, "none", advice)
    if "://" in folder:
        return _Finding(label, f"{folder} (not tried)")
    try:
        os.makedirs(folder, exist_ok=True)  # as JAX would
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in os.scandir(folder)]
    except OSError as error:
        return _Finding(label, f"{folder} cannot be written: {error.strerror}", advice)
    return _Finding(label, f"{folder}, {len(sizes)} files, {format_bytes(sum(sizes))}")


def _server() -> _Finding:
    try:
        import_module("jaxllm.server.process")
    except ImportError as error:
        advice = f"jaxllm serve needs the server extra: {INSTALL_SERVER}"
        return _Finding("Server", str(error), advice)
    return _Finding("Server", "installed")


def _settings(*names: str) -> str:
    return ", ".join(f"{name}={os.environ[name]!r}" for name in names if name in os.environ)
