"""The transformer blocks of towers, over `[..., patch, hidden]`. Families give the names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers import mlp
from jaxllm.layers.linear import Linear, OutputProjection, split_heads
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.splitting import Splitter, in_turn, widen
from jaxllm.runtime.devices import AXIS
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Activation
from pallas_kernels.tower_attention import MAX_WORKING_BYTES, TowerInputs, tower_attention


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """Rope. In each run of `2 * span` channels of a head, i turns with `i + span`."""

    cos: jax.Array  # [patch, 1, run, 2, span]
    sin: jax.Array  # negated for the first of each pair

    @classmethod
    def by(cls, angles: jax.Array, span: int | None = None) -> "Rotation":
        """`angles` is float32 `[patch, head_dim / 2]`. By default, a head is one run."""
        runs = angles.reshape(len(angles), 1, -1, 1, span or angles.shape[-1])
        signed = jnp.concatenate([-runs, runs], axis=-2)
        return cls(jnp.cos(signed), jnp.sin(signed))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Without a concatenation, XLA turns the queries and the keys in one kernel."""
        pairs = x.reshape(*x.shape[:-1], *self.cos.shape[2:])
        return (pairs * self.cos + jnp.flip(pairs, -2) * self.sin).astype(x.dtype).reshape(x.shape)


def axial_angles(places: jax.Array, head_dim: int, theta: float) -> jax.Array:
    """For 2-D rope: those of the first coordinate of `places [patch, 2]`, then of the second."""
    frequencies = theta ** -np.linspace(0, 1, head_dim // 4, endpoint=False)
    return (places[:, :, None] * frequencies.astype(np.float32)).reshape(len(places), -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Patches:
    """What every block is told about its input."""

    backend: Backend = field(metadata={"static": True})
    length: jax.Array | None = None  # how many are real, if some are padding
    rotation: Rotation | None = None

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float | None = None
    ) -> jax.Array:
        """From `[..., patch, head, dim]` to `[..., patch, head * dim]`."""
        if self.rotation:
            q, k = self.rotation(q), self.rotation(k)
        outer = q.shape[:-2]
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
        inputs = TowerInputs(q, k, v, self.length, scale or q.shape[-1] ** -0.5)
        return tower_attention(inputs, self.backend).reshape(*outer, -1)


class SummedProjection(OutputProjection):
    """The last matmul of a block. Split among devices, it adds their shares up itself."""

    def __call__(self, x: Any) -> jax.Array:  # type: ignore[override]
        share = self.share(x, None)
        return share if self.num_shards == 1 else lax.psum(share, AXIS)


class SelfAttention(ParallelProjections):
    """`names` are those of q, k and v, or of one matrix for the three, and then of the output."""

    def __init__(
        self,
        size: int,
        num_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        bias: bool,
        names: Sequence[str] = ("q_proj", "k_proj", "v_proj", "o_proj"),
    ) -> None:
        *inputs, self.output_name = names
        self.head_dim, width = head_dim, num_heads * head_dim
        sizes = dict.fromkeys(inputs, 3 * width // len(inputs))
        self.declare_projections(size, dtype, bias, **sizes)
        setattr(self, self.output_name, SummedProjection(width, size, dtype, bias))

    def fuse(self) -> None:
        if len(self.projections) > 1:
            super().fuse()

    def shard(self, splitter: Splitter) -> None:
        output = getattr(self, self.output_name)
        heads = splitter.evenly(output.in_size // self.head_dim, "attention heads of a tower")
        rows = in_turn(*[widen(heads, self.head_dim)] * (3 // len(self.projections)))
        self.split_projections(splitter, **{name: rows for name, _ in self.projections})
        output.keep_columns(splitter)

    def __call__(self, x: jax.Array, patches: Patches) -> jax.Array:
        parts = self.project(x)
        parts = jnp.split(parts[0], 3, axis=-1) if len(parts) == 1 else parts
        q, k, v = (split_heads(part, self.head_dim) for part in parts)
        return getattr(self, self.output_name)(patches.attend(q, k, v))


class MLP(nnx.Module):
    def __init__(
        self,
        sizes: tuple[int, int, int],  # of the input, the middle and the output
        dtype: DTypeLike,
        activation: Activation,
        bias: bool = True,
        names: tuple[str, str] = ("fc1", "fc2"),
    ) -> None:
        self.activation, self.names = activation, names
        setattr(self, names[0], Linear(*sizes[:2], dtype, bias))
        setattr(self, names[1], SummedProjection(*sizes[1:], dtype, bias))

    def shard(self, splitter: Splitter) -> None:
        up, down = (getattr(self, name) for name in self.names)
        up.keep_rows(splitter, splitter.evenly(up.out_size, "channels of a tower's MLP"))
        down.keep_columns(splitter)

    def __call__(self, x: jax.Array) -> jax.Array:
        up, down = (getattr(self, name) for name in self.names)
        # XLA hands this GELU to cuBLAS, which does it in float32, unless a cast comes between.
        is_fused = self.activation is jax.nn.gelu and up.backend.mosaic and not up.format
        hidden = up(x) if is_fused else up(x).astype(jnp.float32)
        return down(self.activation(hidden).astype(x.dtype))


class GatedMLP(mlp.GatedMLP):
    """Its `activation` takes only the gate."""

    output_projection = SummedProjection

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        gate, up = (y.astype(jnp.float32) for y in self.project(x))
        return self.down_proj((self.activation(gate) * up).astype(x.dtype))


class Block(nnx.Module):
    """Pre-norm. `parts` are a norm, attention, a norm and an MLP, under their names."""

    def __init__(self, **parts: Callable[..., jax.Array]) -> None:
        self.names = tuple(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, x: jax.Array, patches: Patches) -> jax.Array:
        first_norm, attention, second_norm, feed_forward = (
            getattr(self, name) for name in self.names
        )
        x = x + attention(first_norm(x), patches)
        return x + feed_forward(second_norm(x))


def run_blocks(blocks: Iterable[nnx.Module], x: jax.Array, *shared: Any) -> jax.Array:
    """Calls each with `x` and `shared`. Those that are built alike are traced only once."""

    @partial(jax.jit, static_argnums=0)
    def block_step(graph: Any, weights: Any, x: jax.Array, shared: Any) -> jax.Array:
        return nnx.merge(graph, weights)(x, *shared)

    for block in blocks:
        x = block_step(*nnx.split(block), x, shared)
    return x


@dataclass(frozen=True)
class BlockSizes:
    size: int
    width: int  # of the MLP's first matmul
    num_heads: int
    dtype: DTypeLike

    def working_bytes(self, num_patches: int) -> int:
        scores = min(3 * 4 * self.num_heads * num_patches**2, MAX_WORKING_BYTES)
        num_values = num_patches * (10 * self.size + 2 * self.width)
        return num_values * jnp.dtype(self.dtype).itemsize + scores
