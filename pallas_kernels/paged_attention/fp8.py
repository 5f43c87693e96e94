"""How keys and values are held in FP8 pages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

FP8 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = float(jnp.finfo(FP8).max)


class KVScales(NamedTuple):
    """Float32 scalars. FP8 pages hold the keys over `k` and the values over `v`."""

    k: jax.Array
    v: jax.Array


def to_fp8(kv: jax.Array, scales: KVScales | None) -> jax.Array:
    """For `kv [..., 2, dim]`. Large numbers saturate, but infinities become NaN, to be noticed."""
    scaled = kv.astype(jnp.float32)
    if scales is not None:
        scaled /= jnp.stack(scales)[:, None]
    saturated = jnp.clip(scaled, -_LARGEST, _LARGEST)
    return jnp.where(jnp.isfinite(scaled), saturated, jnp.nan).astype(FP8)
