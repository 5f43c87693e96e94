"""What a layer needs to remember. Layers declare it; the engine allocates and owns it.

A layer's state is any pytree with these specs as leaves. It gets back the same tree of arrays.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import pages_shape
from pallas_kernels.window import NO_WINDOW, Window

StateTree = Any


@dataclass(frozen=True)
class PageSpec:
    """Keys and values, held per run of tokens. Layers with one window share a pool of pages."""

    num_kv_heads: int
    head_dim: int
    dtype: DTypeLike
    window: Window = NO_WINDOW

    def array(
        self, num_pages: int, backend: Backend, page_dtype: str | None = None
    ) -> jax.ShapeDtypeStruct:
        """`page_dtype` is the engine's choice, where it has one, in place of the layer's."""
        shape = pages_shape(num_pages, self.num_kv_heads, self.head_dim, backend)
        return jax.ShapeDtypeStruct(shape, page_dtype or self.dtype)


@dataclass(frozen=True)
class SlotSpec:
    """An array of fixed size, held per sequence."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    is_scratch: bool = False  # a prefix hit can do without it, so it calls for no snapshots

    def array(self, num_slots: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((num_slots, *self.shape), self.dtype)
