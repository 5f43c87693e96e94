"""Keys for the programs that write weights. Alike tensors share one, and warm-up can list them."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxllm.runtime.devices import UNTUNED, Devices, Input, Program
from jaxllm.runtime.program_store import ProgramStore
from jaxllm.runtime.threads import Workers
from jaxllm.weights.writing import device_writes

_MAX_THREADS = 8

_Spec = jax.ShapeDtypeStruct


class ProgramKey(NamedTuple):
    """A function that runs on each device, and all else that decides its compiled program."""

    function: Callable[..., Any]
    options: tuple[Any, ...]
    inputs: tuple[tuple[str, Input], ...]
    has_result_part: bool | tuple[bool, ...] = True  # false for a scalar, which every device has
    is_for_one_device: bool = False


def spec_of(array: jax.Array | np.ndarray) -> _Spec:
    return _Spec(array.shape, array.dtype)


def inputs_of(order: tuple[np.ndarray, ...], **sharded: _Spec) -> tuple[tuple[str, Input], ...]:
    """The order of shuffled columns comes last, and is the same on every device."""
    inputs = {name: Input(spec, is_sharded=True) for name, spec in sharded.items()}
    return *inputs.items(), *(("order", Input(spec_of(x))) for x in order)


def equality_key(first: _Spec, second: _Spec) -> ProgramKey:
    return ProgramKey(device_writes.equal, (), inputs_of((), first=first, second=second))


def blank_maker(spec: _Spec, target: Sharding | None) -> Callable[[], jax.Array]:
    """Makes zeros, for a device that is to ignore what it is given."""
    return jax.jit(partial(device_writes.zeros, spec), out_shardings=target)


class KeyedPrograms:
    """Each is compiled when it is first asked for, and kept with the devices."""

    def __init__(self, devices: Devices, store: ProgramStore | None) -> None:
        self._devices, self._store = devices, store

    def __getitem__(self, key: ProgramKey) -> Callable[..., Any]:
        return self._devices.program(_compile, key, self._devices, self._store)

    def compile_all(self, keys: Iterable[ProgramKey], stop: threading.Event | None = None) -> None:
        def compile_one(key: ProgramKey) -> None:
            if not (stop and stop.is_set()):
                self[key]

        with Workers(_MAX_THREADS) as workers:
            for finish in [workers.start(partial(compile_one, key)) for key in keys]:
                finish()


def _compile(key: ProgramKey, devices: Devices, store: ProgramStore | None) -> Callable[..., Any]:
    """Compiles ahead of time, since warm-up has no memory to spare for running programs."""
    function: Callable[..., Any] = partial(key.function, *key.options)
    function = partial(device_writes.write_if_own, function) if key.is_for_one_device else function
    program = Program(function, dict(key.inputs), sharded_outputs=key.has_result_part)
    options = devices.compiler_options | UNTUNED if devices.local[0].platform == "gpu" else None
    name = key.function.__name__
    if store is None:
        return devices.lower(program, name).compile(options)
    stored = store.key(program, name, options)
    return store.load(stored) or store.compile(stored, devices.lower(program, name), options)
