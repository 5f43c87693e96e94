"""Measure sleep, waking and weight updates against the speed of the link to the host."""

import argparse
import ctypes
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxllm._checks as check
from jaxllm._base_llm import handle_of
from jaxllm._reporting import format_bytes
from jaxllm.cli.bench import add_model, open_dummy, start_engine
from jaxllm.cli.flags import add_engine_flags, add_flag
from jaxllm.errors import EngineError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.tensors import ALL_ROWS
from jaxllm.llm import LLM
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.memory import cuda_driver as cuda
from jaxllm.runtime.memory import moves
from jaxllm.runtime.memory.device_memory import GpuMemory
from jaxllm.runtime.memory.host_memory import available_host_bytes, resident_bytes
from jaxllm.sampling_params import SamplingParams

_RUNS = 3
_FILL_STEP_BYTES = 2**27


class _Cycle(NamedTuple):
    sleep_seconds: float
    wake_seconds: float  # to the first token
    gpu_bytes: int  # held while asleep
    host_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_flag(parser, "cycles", int, "of level 1 sleep and waking (default: 50)", default=50)
    text = "time level 2 from files, written to a temporary folder (default: yes)"
    add_flag(parser, "files", bool, text, default=True)
    add_engine_flags(parser)
    parser.set_defaults(enable_sleep_mode=True)


def run(arguments: argparse.Namespace) -> None:
    num_cycles = check.integer("--cycles", arguments.cycles, 2)
    dummy = open_dummy(arguments)
    gpu = GpuMemory(dummy.device) if dummy.device.platform == "gpu" else None
    weight_bytes, bare_bytes = total_bytes(dummy.naming.shapes), resident_bytes()
    if gpu:
        gpu.keep_until_released()  # or the link's time would include mapping memory
    link_rate = measure_link_rate(2**32 if gpu else 2**26)
    floor = weight_bytes / link_rate

    with start_engine(arguments, dummy) as llm:
        cache_bytes = handle_of(llm).info.cache_bytes
        print(f"{weight_bytes / 1e9:.2f} GB of weights, {format_bytes(cache_bytes)} of cache")
        print(f"link to the host: {link_rate / 1e9:.1f} GB/s")
        _wake_to_token(llm)
        cycles = [_cycle(llm, gpu) for _ in range(num_cycles)]
        first, last = cycles[0], cycles[-1]
        _print_times("first sleep", [first.sleep_seconds])
        _print_times("sleep, weights unchanged", [cycle.sleep_seconds for cycle in cycles[1:]])
        wakes = [cycle.wake_seconds for cycle in cycles]
        _print_times("wake to first token", wakes, floor)
        print(
            f"growth over {num_cycles} cycles: {format_bytes(last.gpu_bytes - first.gpu_bytes)} on "
            f"the GPU, {format_bytes(last.host_bytes - first.host_bytes)} on the host, "
            f"of which {format_bytes(cycles[1].host_bytes - first.host_bytes)} in the first"
        )
        llm.sleep(1)
        if gpu:
            total = gpu.free_and_total_bytes()[1]
            print(
                f"asleep: {format_bytes(last.gpu_bytes)} of {format_bytes(total)} in use; "
                f"a second process allocated {format_bytes(_fill_from_another_process())}"
            )

        updates, sleeps = zip(*(_update(llm, dummy, gpu) for _ in range(_RUNS)), strict=True)
        _print_times("update from device arrays", updates)
        _print_times("sleep after an update", sleeps, floor)
        if arguments.files:
            _time_files(llm, weight_bytes)
            _print_times("sleep without a host copy", [llm.sleep(1).seconds])
        at_level_1 = resident_bytes()
        llm.sleep(2)
        print(
            f"host memory: {format_bytes(bare_bytes)} before the engine; "
            f"{format_bytes(at_level_1)} at level 1, which adds "
            f"{(at_level_1 - bare_bytes) / weight_bytes:.2f} x the weights; "
            f"{format_bytes(resident_bytes())} at level 2"
        )


def measure_link_rate(num_bytes: int) -> float:
    """The best of five copies to pinned host memory and five back, in bytes a second."""
    on_device = [jnp.arange(num_bytes // 4, dtype=jnp.uint32)]
    on_host = moves.copy_to_host(on_device)
    out = min(_seconds(lambda: moves.copy_to_host(on_device, on_host)) for _ in range(5))
    back = min(_seconds(lambda: moves.start_copy_to_device(on_host)) for _ in range(5))
    return num_bytes / min(out, back)


def _cycle(llm: LLM, gpu: GpuMemory | None) -> _Cycle:
    sleep_seconds = _seconds(lambda: llm.sleep(1))
    free, total = gpu.free_and_total_bytes() if gpu else (0, 0)
    host_bytes = resident_bytes()
    wake_seconds = _seconds(lambda: _wake_to_token(llm))
    return _Cycle(sleep_seconds, wake_seconds, total - free, host_bytes)


def _update(llm: LLM, dummy: Checkpoint, gpu: GpuMemory | None) -> tuple[float, float]:
    """Times an update as a trainer does it, with the cache asleep, and the sleep that follows."""
    llm.wake_up(["weights"])
    seconds = 0.0
    for part in _new_weights(dummy, gpu.allocatable_bytes() if gpu else available_host_bytes()):
        seconds += _seconds(lambda: llm.update_weights(part))  # noqa: B023
        moves.delete_arrays(part)
    _wake_to_token(llm)
    return seconds, _seconds(lambda: llm.sleep(1))


def _new_weights(dummy: Checkpoint, free_bytes: int) -> Iterator[dict[str, jax.Array]]:
    """New dummy weights, in one part if the device has room for them twice."""
    part, size = {}, 0
    for name, tensor in dummy.open_tensors(seed=1).tensors.items():
        part[name] = tensor.read(ALL_ROWS).block_until_ready()
        size += part[name].nbytes
        if size > free_bytes // 2:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _time_files(llm: LLM, weight_bytes: int) -> None:
    def save_safetensors(folder: Path) -> None:
        handle_of(llm).write_safetensors(folder).result()
        llm.update_weights(folder)

    for name, save in (("orbax", llm.save_checkpoint), ("safetensors", save_safetensors)):
        llm.wake_up(["weights"])
        with tempfile.TemporaryDirectory() as folder:
            saving = _seconds(lambda: save(Path(folder)))  # noqa: B023
            times = []
            for _ in range(_RUNS):
                llm.sleep(2)
                times.append(_seconds(lambda: _wake_to_token(llm)))
            rate = weight_bytes / statistics.median(times) / 1e9
            _print_times(f"level 2 to first token, {name}", times, note=f"{rate:.1f} GB/s")
            if name == "orbax":
                _print_times("save_checkpoint", [saving])


def _wake_to_token(llm: LLM) -> None:
    llm.wake_up()
    params = SamplingParams(max_tokens=1, temperature=0)
    [output] = llm.generate({"prompt_token_ids": list(range(8))}, params, use_tqdm=False)
    if output.outputs[0].finish_reason == "error":
        raise EngineError(output.outputs[0].stop_reason)


def _seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def _print_times(label: str, times: Any, floor: float = 0, note: str = "") -> None:
    median = statistics.median(times)
    spread = f"({min(times):.3f} to {max(times):.3f})" if len(times) > 1 else ""
    note = f"{median / floor:.2f} x the link's floor" if floor else note
    print(f"{label:36}{median:7.3f} s {spread:18} {note}".rstrip(), flush=True)


def _fill_from_another_process() -> int:
    command = [sys.executable, "-c", f"import {__name__} as bench; print(bench.fill_gpu())"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise EngineError(f"the second process failed: {done.stderr.strip()[-500:]}")
    return int(done.stdout)


def fill_gpu() -> int:
    """Allocates until the driver refuses. Only the end of the process frees it."""
    allocated, address, size = 0, ctypes.c_uint64(), ctypes.c_size_t(_FILL_STEP_BYTES)
    with cuda.context_of(jax.local_devices()[0]), suppress(EngineError):
        while True:
            cuda.call("cuMemAlloc_v2", ctypes.byref(address), size)
            allocated += _FILL_STEP_BYTES
    return allocated
