"""The layout of the KV cache's pages, and writing to them."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, MOSAIC_PART_DIM, Backend
from pallas_kernels.paged_attention.fp8 import FP8, KVScales, to_fp8

_MAX_HEAD_DIM = 2 * MOSAIC_PART_DIM


def kernel_obstacle(head_dim: int) -> str | None:
    """Why the kernel cannot take this size, if it cannot."""
    if head_dim > _MAX_HEAD_DIM:
        return f"no kernel takes heads wider than {_MAX_HEAD_DIM}"
    return None


def pages_shape(
    num_pages: int, num_kv_heads: int, head_dim: int, backend: Backend
) -> tuple[int, ...]:
    """All layers have the backend's page size, but only heads that a kernel takes are padded."""
    if backend.mosaic and not kernel_obstacle(head_dim):
        head_dim += -head_dim % (MOSAIC_CHANNEL_MULTIPLE * -(-head_dim // MOSAIC_PART_DIM))
    return num_pages, num_kv_heads, 2, backend.page_size, head_dim


def write_pages(
    pages: jax.Array,
    k: jax.Array,
    v: jax.Array,
    page_ids: jax.Array,
    offsets: jax.Array,
    kv_scales: KVScales | None = None,
) -> jax.Array:
    """Stores `k` and `v`, each `[token, kv_head, dim]`, at each token's page and offset.

    Page 0 is for padding, which may or may not be stored. No other tokens may share a place.
    """
    check_scales(pages, kv_scales)
    update = widen(jnp.stack([k, v], axis=2), pages.shape[-1])
    update = to_fp8(update, kv_scales) if pages.dtype == FP8 else update.astype(pages.dtype)
    arrays = pages, update, page_ids, offsets
    write = _write_token if len(update) == 1 else _scatter  # which takes twice as long
    if pages.dtype == FP8:
        return lax.platform_dependent(*arrays, cpu=_write_bytes, default=write)
    return write(*arrays)


def check_scales(pages: jax.Array, kv_scales: KVScales | None) -> None:
    if kv_scales is not None and pages.dtype != FP8:
        raise ValueError(f"only {FP8} pages have scales, not {pages.dtype} ones")


def widen(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def _write_token(
    pages: jax.Array, update: jax.Array, page_ids: jax.Array, offsets: jax.Array
) -> jax.Array:
    zero = jnp.zeros_like(offsets[0])
    start = (page_ids[0].astype(zero.dtype), zero, zero, offsets[0], zero)
    return lax.dynamic_update_slice(pages, update[:, :, :, None], start)


def _write_bytes(pages: jax.Array, *by_token: jax.Array) -> jax.Array:
    """On a CPU, XLA would convert the whole array to write FP8, and copy it to scatter bytes."""

    def write(pages: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, None]:
        as_bytes = (lax.bitcast_convert_type(x, jnp.uint8) for x in (pages, token[0]))
        return lax.bitcast_convert_type(_write_token(*as_bytes, *token[1:]), FP8), None

    if len(by_token[0]) == 1:  # without a loop around it, the write would not be in place
        by_token = tuple(x.repeat(2, axis=0) for x in by_token)
    return lax.scan(write, pages, [x[:, None] for x in by_token])[0]


def _scatter(
    pages: jax.Array, update: jax.Array, page_ids: jax.Array, offsets: jax.Array
) -> jax.Array:
    """As a scatter of whole rows, XLA does it in place and transposes nothing."""
    _, num_kv_heads, _, page_size, width = pages.shape
    planes = page_ids[:, None] * (2 * num_kv_heads) + jnp.arange(2 * num_kv_heads)
    rows, flat = planes * page_size + offsets[:, None], pages.reshape(-1, width)
    # Unless rows are unique, a GPU stores 16 bits in a compare-and-swap loop, in which thousands
    # of padding tokens would fight over one place for a second. So each gets its own, out of range.
    beyond = len(flat) + jnp.arange(rows.size).reshape(rows.shape)
    target = flat.at[jnp.where(page_ids[:, None] > 0, rows, beyond).ravel()]
    written = target.set(update.reshape(-1, width), mode="drop", unique_indices=True)
    return written.reshape(pages.shape)
