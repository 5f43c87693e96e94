"""Projections of one input, which the engine fuses into one matmul."""

import itertools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.deferred import Input
from jaxllm.layers.linear import Linear
from jaxllm.layers.splitting import Indices, Splitter
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Activation, finish
from pallas_kernels.fp8_matmul import Fp8Rows


class ParallelProjections(nnx.Module):
    """A layer in which several `Linear`s read one input, so that one matmul can serve them.

    Users always see them apart. Only the engine's private copy of a model calls `fuse`.
    """

    takes_deferred = True
    backend = Backend()  # only the engine's private copy gets another
    fused_names: tuple[tuple[str, ...], ...] = ()

    def declare_projections(
        self, in_size: int, dtype: DTypeLike, bias: bool, /, **out_sizes: int
    ) -> None:
        self.projections = tuple(out_sizes.items())
        for name, out_size in out_sizes.items():
            setattr(self, name, Linear(in_size, out_size, dtype, bias))

    def split_projections(self, splitter: Splitter, /, **rows: Indices) -> None:
        """Those that are not named are split evenly."""
        for name, size in self.projections:
            own = rows[name] if name in rows else splitter.evenly(size, f"rows of {name}")
            getattr(self, name).keep_rows(splitter, own)
        self.projections = tuple((x, getattr(self, x).out_size) for x, _ in self.projections)

    def project(self, x: Input, cuts_first: bool = True) -> list[jax.Array]:
        """Unless it is cut, the first result may go on into the channels of others."""
        sizes, results = dict(self.projections), dict[str, jax.Array]()
        for index, names in enumerate(self.fused_names):
            splits = list(itertools.accumulate(sizes[name] for name in names[:-1]))
            whole = getattr(self, f"fused_{index}")(x)
            results.update(zip(names, jnp.split(whole, splits, axis=-1), strict=True))
            if not (index or cuts_first):
                results[names[0]] = whole
        # An adapter around a projection may give a wider dtype.
        return [results[n] if results else getattr(self, n)(x).astype(x.dtype) for n in sizes]

    def project_gated(self, x: Input, gating: Activation, reader: Linear) -> jax.Array | Fp8Rows:
        """For two projections of one size, which `gating` takes in float32, and then `reader`."""
        if len(self.fused_names) == 1:
            return self.fused_0.gated(x, gating, reader)  # type: ignore[attr-defined]
        if self.backend.invariant:  # as the fused matmul would
            return finish(jnp.concatenate(self.project(x), -1), None, gating, None, self.backend)
        return gating(*(y.astype(jnp.float32) for y in self.project(x))).astype(x.dtype)

    def fuse(self) -> None:
        """Replaces the projections of each form by one `fused_<n>`, with their rows in order."""
        by_form: dict[Hashable, dict[str, Linear]] = {}
        for name, _ in self.projections:
            form: Hashable = None
            if format_ := (part := getattr(self, name)).format:
                dtypes = tuple((role, x.dtype) for role, x in format_.device_shapes().items())
                form = name if format_.order_field else (format_.encoding, dtypes)
            by_form.setdefault(form, {})[name] = part
            delattr(self, name)
        self.fused_names = tuple(map(tuple, by_form.values()))
        for index, parts in enumerate(by_form.values()):
            first, out_size = next(iter(parts.values())), sum(x.out_size for x in parts.values())
            fused = Linear(first.in_size, out_size, first.dtype, first.bias is not None)
            if formats := [(name, x.format) for name, x in parts.items() if x.format]:
                fused.pack(formats)
            setattr(self, f"fused_{index}", fused)
