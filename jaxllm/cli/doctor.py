"""Show what an engine would use on this machine, whether a model fits, and what to change."""

import argparse
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec

import jax

import jaxllm._checks as check
from jaxllm._reporting import format_bytes
from jaxllm._version import __version__
from jaxllm.cli.device_survey import Survey, survey_in_subprocess
from jaxllm.cli.findings import Finding, print_findings
from jaxllm.cli.flags import add_engine_flags, add_flag, engine_keywords
from jaxllm.cli.model_fit import Machine, ModelFit
from jaxllm.cli.serve import INSTALL_SERVER
from jaxllm.errors import EngineError, InvalidArgumentError
from jaxllm.media.decoding import missing_library
from jaxllm.runtime.compile_cache import enable_disk_cache
from jaxllm.runtime.memory import cuda_driver
from jaxllm.runtime.memory.allocator import ALLOCATOR, FRACTIONS, PREALLOCATE, chosen_allocator
from jaxllm.runtime.memory.host_memory import available_host_bytes, cgroup_limit_bytes
from pallas_kernels.backend import MIN_MOSAIC_JAX

_CUDA_MAJORS = (13, 12)  # those that JAX has plugins for
_MAX_GPU_GIB = 2**16
_LOW_SHARE = 0.8  # of a GPU's memory; an engine that has it to itself takes 0.92
_HIDING_VARIABLES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "CUDA_VISIBLE_DEVICES")
_ALLOCATOR_COSTS = {
    "platform": "makes steps about a quarter slower",
    "vmm": "keeps a sleeping engine's weights on the GPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a hub id, folder or GGUF file to plan memory for; no weights are read"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=text)
    add_flag(parser, "gpu_memory_gib", float, "plan for a GPU of this size, and not this machine")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords, size_gib = engine_keywords(arguments), arguments.gpu_memory_gib
    if arguments.model is None and (keywords or size_gib is not None):
        raise InvalidArgumentError("these flags need a model: jaxllm doctor MODEL")
    findings, fit = list[Finding](), None
    if size_gib is not None:
        machine = Machine.of_size(check.positive("--gpu-memory-gib", size_gib, _MAX_GPU_GIB))
    else:
        survey = survey_in_subprocess()
        findings += _findings(survey)
        if not survey.devices:
            print_findings(findings)
            raise EngineError("JAX could not start")
        machine = Machine.of_survey(survey)
    if arguments.model is not None:
        fit = ModelFit(arguments.model, keywords, machine)
        findings += fit.findings()
    print_findings(findings)
    if fit and fit.refusal:
        raise EngineError(f"{arguments.model!r} does not fit")


def _findings(survey: Survey) -> Iterator[Finding]:
    python = f"Python {platform.python_version()}"
    yield Finding("Versions", f"jaxllm {__version__}, JAX {jax.__version__}, {python}")
    yield _cuda(survey)
    for index, device in enumerate(survey.devices):
        yield Finding(f"Device {index}", device)
    if not survey.devices:
        suspects = _settings("XLA_FLAGS", *_HIDING_VARIABLES)
        advice = "JAX could not start."
        yield Finding("Devices", "none", advice + (f" Check {suspects}." if suspects else ""))
    for line in survey.log:
        yield Finding("JAX said", line)
    if survey.is_gpu:
        yield _gpu_memory(survey)
    yield _allocator(survey)
    if survey.devices:
        yield _kernels(survey)
    yield from (_host_memory(survey), _compile_cache(), _server(), _media())


def _cuda(survey: Survey) -> Finding:
    driver, plugins = cuda_driver.newest_cuda(), _cuda_plugins()
    found = [f"a driver for CUDA {driver[0]}.{driver[1]}" if driver else "no NVIDIA driver"]
    found += [f"JAX's plugin {version} for CUDA {major}" for major, version in plugins.items()]
    advice = "" if survey.is_gpu else _why_no_gpu(driver and driver[0], plugins)
    return Finding("CUDA", "; ".join(found), advice)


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


def _gpu_memory(survey: Survey) -> Finding:
    share = f"{format_bytes(survey.usable_bytes)} of {format_bytes(survey.total_bytes)}"
    finding = Finding("GPU memory", f"an engine would take up to {share}")
    if survey.is_integrated:
        finding.value += ", which is also the host's memory"
    elif survey.free_bytes < _LOW_SHARE * survey.total_bytes:
        finding.advice = f"Other processes leave an engine only {share}; nvidia-smi lists them."
    elif survey.usable_bytes < _LOW_SHARE * survey.total_bytes:
        name = next(filter(os.environ.get, FRACTIONS), FRACTIONS[0])
        finding.advice = f"JAX limits an engine to {share}. Set {name}=0.95."
    return finding


def _allocator(survey: Survey) -> Finding:
    name = chosen_allocator()
    if not survey.is_gpu:
        return Finding("Allocator", f"{name}, but only a GPU uses it")
    if name != "cuda_async":
        cost = _ALLOCATOR_COSTS.get(name, "keeps a sleeping engine's memory from other processes")
        return Finding("Allocator", name, f"Unset {ALLOCATOR}: {name} {cost}.")
    if not survey.can_release:
        advice = "Sleep cannot give memory to other processes: the driver shows no memory pool."
        return Finding("Allocator", name, f"{advice} Try a newer driver.")
    finding = Finding("Allocator", f"{name}; sleep gives memory back to other processes")
    if os.environ.get(PREALLOCATE) not in ("false", "False", "0"):  # as JAX reads it
        finding.advice = f"Unset {PREALLOCATE}, or JAX takes most of the GPU before it is needed."
    return finding


def _kernels(survey: Survey) -> Finding:
    finding = Finding("Kernels", survey.kernels)
    if survey.is_portable:
        finding.value += ", which each start checks against plain JAX"
    if survey.is_gpu and not survey.has_kernels and jax.__version_info__ < MIN_MOSAIC_JAX:
        needed = ".".join(map(str, MIN_MOSAIC_JAX))
        upgrade = f'Run: pip install "jax[cuda{max(_cuda_plugins(), default=12)}]=={needed}"'
        if sys.version_info < (3, 12):
            upgrade = "Install jaxllm again under Python 3.12 or newer."
        finding.advice = f"Before JAX {needed}, much slower plain JAX runs. {upgrade}"
    return finding


def _host_memory(survey: Survey) -> Finding:
    available, limit = available_host_bytes(), cgroup_limit_bytes()
    within = f"under a cgroup's limit of {format_bytes(limit)}" if limit else "with no cgroup limit"
    finding = Finding("Host memory", f"{format_bytes(available)} available, {within}")
    if available < survey.usable_bytes:
        remedy = "Raise the container's or job's memory limit, or sleep" if limit else "Sleep"
        finding.advice = (
            f"Level 1 sleep cannot hold more than {format_bytes(available)} of weights. "
            f"{remedy} at level 2 with larger models."
        )
    return finding


def _compile_cache() -> Finding:
    label, cost = "Compile cache", "Every start compiles again."
    if not jax.config.values["jax_enable_compilation_cache"]:
        return Finding(label, "off", f"{cost} Unset JAX_ENABLE_COMPILATION_CACHE.")
    enable_disk_cache()
    advice = f"{cost} Set JAX_COMPILATION_CACHE_DIR to a folder that you can write to."
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return Finding(label, "none", advice)
    if "://" in folder:
        return Finding(label, f"{folder} (not tried)")
    try:
        os.makedirs(folder, exist_ok=True)  # as JAX would
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in os.scandir(folder)]
    except OSError as error:
        return Finding(label, f"{folder} cannot be written: {error.strerror}", advice)
    return Finding(label, f"{folder}, {len(sizes)} files, {format_bytes(sum(sizes))}")


def _server() -> Finding:
    try:
        import_module("jaxllm.server.process")
    except ImportError as error:
        advice = f"jaxllm serve needs the server extra: {INSTALL_SERVER}"
        return Finding("Server", str(error), advice)
    return Finding("Server", "installed")


def _media() -> Finding:
    """It is no advice, since most programs need none of it."""
    if missing_library("image") or missing_library("audio") or not find_spec("aiohttp"):
        return Finding("Media", "images and audio need the extra: pip install 'jaxllm[media]'")
    return Finding("Media", "installed")


def _settings(*names: str) -> str:
    return ", ".join(f"{name}={os.environ[name]!r}" for name in names if name in os.environ)
