"""Reads what the configs of towers and the settings of their processors have in common."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.activations import squared_relu
from jaxllm.media.pixels import NUM_CHANNELS, Pixels
from jaxllm.models.hf_config.config import HFConfig
from pallas_kernels.dense_matmul import Activation

MAX_LAYERS = 256
HALVES = (0.5, 0.5, 0.5)
_MAX_RESAMPLE = 5

exact_gelu = partial(jax.nn.gelu, approximate=False)
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), jax.nn.gelu),
    "gelu": exact_gelu,
    "silu": jax.nn.silu,
    "relu2": squared_relu,
}


def read_activation(config: HFConfig, name: str, default: str) -> Activation:
    return _ACTIVATIONS[check.choice(name, config.get(name, default), _ACTIVATIONS)]


def read_theta(vision: HFConfig, head_dim: int, default: float) -> float:
    """Of a rope by row and column, in the spelling of transformers 4 or 5."""
    if head_dim % 4:
        check.refuse("the size of a tower's head", "a multiple of 4", head_dim)
    rope = vision.section("rope_parameters")
    check.choice("rope_type", rope.get("rope_type", "axial"), ("axial", "default"))
    return rope.positive("rope_theta", vision.get("rope_theta", default))


def divide(total: int, count: int, what: str) -> int:
    """`what` names the two, as in "hidden_size by num_heads"."""
    if total % count:
        raise InvalidArgumentError(f"cannot divide {what}: they are {total} and {count}")
    return total // count


def read_pixels(
    settings: HFConfig,
    patch_size: int,
    resample: int,
    mean: Sequence[float] = HALVES,
    std: Sequence[float] = HALVES,
) -> Pixels:
    """The last three arguments are the defaults of the family's class in transformers."""
    if not settings.flag("do_resize", True):
        raise InvalidArgumentError("a processor without do_resize is not supported")
    resample = check.integer("resample", settings.get("resample", resample), 0, _MAX_RESAMPLE)
    is_rescaled = settings.flag("do_rescale", True)
    factor = settings.positive("rescale_factor", 1 / 255) if is_rescaled else 1.0
    means, stds = np.zeros(NUM_CHANNELS), np.ones(NUM_CHANNELS)
    if settings.flag("do_normalize", True):
        means = _per_channel(settings, "image_mean", mean, -1e3)
        stds = _per_channel(settings, "image_std", std, 1e-3)
    scale, shift = (tuple(x.tolist()) for x in (factor / stds, -means / stds))
    return Pixels(patch_size, resample, scale, shift)


def _per_channel(settings: HFConfig, name: str, default: Sequence[float], low: float) -> np.ndarray:
    given = settings.get(name, default)
    values = given if isinstance(given, list | tuple) else [given] * NUM_CHANNELS
    if len(values) != NUM_CHANNELS:
        check.refuse(name, "one number or three", given)
    return np.array([check.number(name, value, low, 1e3) for value in values])
