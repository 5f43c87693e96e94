"""Seeded random weights, made on the device."""

import math
import zlib
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.files.naming import Naming
from jaxllm.files.tensors import StoredTensor
from jaxllm.layers.quantized.formats import OFFSETS_ROLE, Format, QuantTensor
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers, quantized_formats

_GAINS = (".weight", "scale", ".layer_scalar", ".running_var")  # if they are vectors
_ROUTER_BIASES = (".router.bias", ".e_score_correction_bias")
_RESIDUAL_WRITERS = (".o_proj.", ".out_proj.", ".down_proj")
_OFFSET_TABLE = ".d2t"
_CODE_RMS = {"e4m3": 97.0, "e2m1": 2.93}
_MIDDLE_CODE = {"uint4": 8, "uint8": 128}


class _Programs:
    """JAX keeps a program while its function lives, so each set of weights has its own."""

    def __init__(self) -> None:
        self.uniform = jax.jit(partial(_uniform), static_argnames=("shape", "dtype"))
        self.random_codes = jax.jit(partial(_random_codes), static_argnames=("shape", "dtype"))
        self.filled = jax.jit(partial(_filled), static_argnames="field")


def random_tensors(
    model: CausalLM, naming: Naming, seed: int, of_draft: bool = False
) -> Iterator[StoredTensor]:
    """The language model's and its towers', or the draft's. None depends on the other parts."""
    # What layers add has a part that all tokens share, and that would send them all to the same
    # experts. Kept as small as an embedding, it does not.
    size = model.hidden_size * len(model.model.layers)
    residual_scale = 1.0 if all(map(naming.is_draft, expert_layers(model))) else size**-0.5
    formats = {
        f"{x}.{field.name}": own for x, own in quantized_formats(model) for field in own.fields
    }
    programs = _Programs()

    def draw(name: str, _rows: slice) -> jax.Array:
        if name in naming.constants:
            return jnp.asarray(naming.constants[name])
        own_seed = np.uint32(zlib.crc32(f"{seed} {name}".encode()))
        gain = residual_scale if any(part in name for part in _RESIDUAL_WRITERS) else 1.0
        if name in formats:
            return _draw_quantized(programs, naming.fields[name], formats[name], own_seed, gain)
        return _draw_plain(programs, name, naming.shapes[name], own_seed, gain)

    for name in (x for x in naming.shapes if naming.is_draft(x) == of_draft):
        spec, read = naming.shapes[name], partial(draw, name)
        yield StoredTensor(
            name, spec.shape, spec.dtype, read, "dummy", reads_in_parts=False, on_device=True
        )


def _draw_plain(
    programs: _Programs, name: str, spec: jax.ShapeDtypeStruct, seed: np.uint32, gain: float
) -> jax.Array:
    if spec.dtype == np.int32:  # a draft's table, which then maps each token to itself
        ids = np.arange(spec.size, dtype=np.int32).reshape(spec.shape)
        return jnp.asarray(ids * 0 if name.endswith(_OFFSET_TABLE) else ids)
    # A matrix scaled like this keeps the size of its input, so logits stay finite at any depth.
    mean, bound = 0.0, gain * (3 / (spec.shape or (1,))[-1]) ** 0.5
    if spec.ndim <= 1 and name.endswith(_GAINS):
        mean, bound = 1.0, min(bound, 0.25)
    elif name.endswith(_ROUTER_BIASES):
        bound = 0.0
    return programs.uniform(seed, mean, bound, spec.shape, spec.dtype)


def _draw_quantized(
    programs: _Programs, field: QuantTensor, format_: Format, seed: np.uint32, gain: float
) -> jax.Array:
    """Random codes, under the even scales that give them the size of plain dummy weights."""
    if field.role.endswith("words"):
        return programs.random_codes(seed, field.spec.shape, field.dtype)
    encoding, roles = format_.encoding, {own.role for own in format_.fields}
    middle = encoding.zero or _MIDDLE_CODE.get(encoding.kind, 0) * (1 + ("high_words" in roles))
    scale = gain * encoding.in_size**-0.5 / _CODE_RMS.get(encoding.kind, middle / 3**0.5)
    is_outer = roles & {"row_scales", "row_divisors", "super_scales"}
    values = {"row_scales": scale, "row_divisors": 1 / scale, "zeros": middle}
    values |= {"super_scales": scale, "super_mins": scale * middle, OFFSETS_ROLE: -scale * middle}
    values["scales"] = 0x101 if "super_mins" in roles else 1 if is_outer else scale
    if encoding.kind == "e2m1" and not is_outer:  # a power of two
        values["scales"] = 127 + round(math.log2(scale))
    return programs.filled(values.get(field.role, 1), field)


def _random_codes(seed: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    bits = jax.random.bits(jax.random.key(seed), shape, np.dtype(f"u{dtype.itemsize}"))
    # An even mantissa is never NaN.
    return lax.bitcast_convert_type(bits & 0xFE if dtype == jnp.float8_e4m3fn else bits, dtype)


def _filled(value: float, field: QuantTensor) -> jax.Array:
    one_matrix = field.encode(jnp.full((field.num_rows, field.num_columns), value))
    return jnp.broadcast_to(one_matrix, field.spec.shape)


def _uniform(
    seed: jax.Array, mean: float, bound: float, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1)
    return (mean + bound * noise).astype(dtype)
