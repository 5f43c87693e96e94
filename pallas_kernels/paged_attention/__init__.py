"""Causal attention of a ragged batch over a paged KV cache.

Pages are one array of `pages_shape`. Their dtype is that of the queries, or `float8_e4m3fn`.
"""

from dataclasses import replace

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import invariant_twin, twin
from pallas_kernels.paged_attention.fp8 import FP8, KVScales
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.pages import (
    check_scales,
    kernel_obstacle,
    pages_shape,
    widen,
    write_pages,
)

__all__ = [
    "FP8",
    "AttentionInputs",
    "KVScales",
    "kernel_obstacle",
    "paged_attention",
    "pages_shape",
    "write_pages",
]


def paged_attention(inputs: AttentionInputs, backend: Backend) -> jax.Array:
    """An array like `q`, undefined for tokens that no sequence owns.

    The kernels need buffers aligned to 256 bytes. If an input is a slice of a larger array in the
    same `jit`, compile with `xla_gpu_enable_dynamic_slice_fusion=false`.
    """
    q, pages, dim = inputs.q, inputs.pages, inputs.q.shape[-1]
    if q.shape[1] % pages.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {pages.shape[1]} KV heads")
    check_scales(pages, inputs.kv_scales)
    inputs = replace(inputs, q=widen(q, pages.shape[-1]))
    if inputs.ragged.is_decode:  # a lone query has no later keys
        inputs = replace(inputs, visible_end=None)
    if not backend.has_kernel("paged_attention") or kernel_obstacle(dim):
        return (invariant_twin if backend.invariant else twin).attend(inputs)[..., :dim]
    if pages.shape != pages_shape(len(pages), pages.shape[1], dim, backend):
        raise ValueError(f"pages of shape {pages.shape} were not laid out by pages_shape()")
    if q.dtype.itemsize != 2 or pages.dtype not in (q.dtype, FP8):
        raise ValueError(f"no kernel takes {q.dtype} queries with {pages.dtype} pages")
    # Imported late: the modules need a newer JAX than the twin does.
    from pallas_kernels.paged_attention import hopper, hopper_prefill, portable

    if not (backend.portable or backend.invariant) and hopper_prefill.takes(inputs):
        return hopper_prefill.attend(inputs, backend.num_sms)[..., :dim]
    return (portable if backend.portable else hopper).attend(inputs, backend)[..., :dim]
