"""An engine's weights, awake and asleep."""

import jax
import numpy as np

from jaxllm.files.tensors import ALL_ROWS
from tests.support.engine.parts import _idle_parts_of, _parts_of, handle_of


def weights_on_device(llm):
    """In the layout that the programs take, without those that are freed."""
    return jax.tree.leaves(_idle_parts_of(llm).weights.on_device)


def weights_on_host(llm):
    return jax.tree.leaves(_idle_parts_of(llm).weights._on_host)


def held_bytes(llm):
    return [np.asarray(array).tobytes() for array in weights_on_device(llm)]


def held_tensors(llm, is_wanted=lambda name: True):
    """As a checkpoint has them, by name."""
    tensors = _idle_parts_of(llm).weights.logical_tensors()
    return {x.name: np.asarray(x.read(ALL_ROWS)) for x in tensors if is_wanted(x.name)}


def has_updates(llm):
    return _parts_of(llm).weights.has_updates


def set_weight_version(llm, version):
    _parts_of(llm).engine.weight_version = version


def sleeper_of(llm):
    """For tests that watch its `sleep` and `wake_up`, or make them fail."""
    return handle_of(llm)._sleeper


def sleep_level_of(llm):
    return handle_of(llm).snapshot().sleep_level


def set_default_sleep_level(llm, level):
    handle = handle_of(llm)
    handle.info = handle.info._replace(sleep_level=level)


def is_on_device(llm):
    """An update of a sleeping model passes through the device, one parameter at a time."""
    parts = _parts_of(llm)
    return parts.runner.state is not None or all(x is not None for x in parts.weights.on_device)


def sleep_as_on(llm, device):
    """The rules of a "cpu", or of a "discrete" or "integrated" GPU, without its driver."""
    sleeper = sleeper_of(llm)
    sleeper.keeps_host_copy = device == "discrete"
    sleeper.memory.is_integrated = device == "integrated"
