"""What Gated DeltaNet and Mamba-2 share: a short convolution, a recurrence, and their state."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.linear import declare
from jaxllm.layers.rearranged import Arrangement, Rearranged
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.splitting import Indices, Split, Splitter, widen
from jaxllm.layers.state import SlotSpec
from jaxllm.layers.training import read
from pallas_kernels import causal_conv, recurrence
from pallas_kernels.backend import Backend
from pallas_kernels.rounding import fence, rounded

_FORGET = -1e4  # as a log of the decay, it leaves exactly nothing of the state


class RecurrentState(NamedTuple):
    tails: Any = None
    matrices: Any = None
    saved: Any = None  # in an engine that speculates


@dataclass(frozen=True)
class RecurrentConfig:
    """The heads of a group share their query and key."""

    hidden_size: int
    num_groups: int
    num_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    eps: float
    num_tentative: int = 0  # the most tokens of a sequence that a step may have to take back

    @property
    def key_size(self) -> int:
        return self.num_groups * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def conv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    def split(self, splitter: Splitter) -> tuple["RecurrentConfig", Indices, Indices, Indices]:
        """A device's config, and its heads, key channels and value channels."""
        groups = splitter.evenly(self.num_groups, "groups of recurrent heads")
        heads = widen(groups, self.num_heads // self.num_groups)
        own = replace(self, num_groups=groups.shape[1], num_heads=heads.shape[1])
        return own, heads, widen(groups, self.key_dim), widen(heads, self.value_dim)

    def state_spec(self, dtype: DTypeLike) -> RecurrentState:
        count, heads, saved = self.num_tentative, self.num_heads, None
        if count:
            saved = recurrence.SavedWrites(
                SlotSpec((2 * count, self.num_groups, self.key_dim), dtype),
                SlotSpec((2 * count, heads), jnp.float32),
                SlotSpec((count, heads, self.value_dim), jnp.float32),
            )
        return RecurrentState(
            SlotSpec((self.num_taps - 1 + count, self.conv_size), jnp.float32),
            SlotSpec((heads, self.value_dim, self.key_dim), jnp.float32),
            saved,
        )


class CausalConv(Rearranged):
    """Depthwise, and followed by SiLU."""

    def __init__(self, config: RecurrentConfig, dtype: DTypeLike, bias: bool) -> None:
        self.weight = declare((config.conv_size, 1, config.num_taps), dtype)
        self.bias = declare((config.conv_size,), dtype) if bias else None

    def keep_channels(self, splitter: Splitter, channels: Indices) -> None:
        for name in ("weight", "bias"):
            splitter.keep(self, name, Split(0, channels))

    def arrangements(self) -> dict[str, Arrangement]:
        return {"weight": _taps_first}

    def kernel_obstacle(self) -> str | None:
        num_channels, _, num_taps = self.weight.shape
        return causal_conv.kernel_obstacle(num_taps, num_channels)

    def __call__(
        self,
        x: jax.Array,
        tails: Any,
        batch: AnyBatch,
        *splits: int,
        heads: causal_conv.HeadLengths | None = None,
    ) -> tuple[list[jax.Array], Any]:
        """Takes the first channels of `x`, and cuts the result at `splits`."""
        taps, bias = self.arranged("weight"), read(self, "bias")
        if isinstance(batch, Sequences):
            offsets = batch.segments.offsets if batch.segments else None
            out = causal_conv.convolve_from_zero(x[..., : taps.shape[1]], taps, bias, offsets)
            return causal_conv.into_parts(out, splits, heads, batch.backend), None
        num_rejected = batch.rollback.num_rejected if batch.rollback else None
        inputs = causal_conv.ConvInputs(
            x, taps, bias, tails, batch.slots, batch.ragged, splits, heads, num_rejected
        )
        return causal_conv.causal_conv(inputs, batch.backend)


def softplus(x: jax.Array, backend: Backend) -> jax.Array:
    if not backend.invariant:
        return jax.nn.softplus(x)
    # On a CPU, `log1p` rounds by the shape. This is `2 atanh(z)`, with z at most a third.
    small = rounded(jnp.exp(-abs(x)))
    z = rounded(small / (2 + small))
    series, square = jnp.zeros_like(z), rounded(z * z)
    for power in range(15, 0, -2):
        series = rounded(series * square) + 2 / power
    return jnp.maximum(x, 0) + rounded(series * z)


def log_decay(log_rate: jax.Array, step: jax.Array, backend: Backend) -> jax.Array:
    """`log_rate` is `[head]`, and `step` is `[..., head]`."""
    if backend.invariant:  # XLA has other exponentials for constants and for a few values
        log_rate = jnp.where(jnp.isnan(step), step, log_rate)
    return fence(-fence(jnp.exp(log_rate), backend) * step, backend)


def recur(
    by_token: recurrence.TokenInputs, state: RecurrentState, batch: AnyBatch, delta_rule: bool
) -> tuple[jax.Array, RecurrentState]:
    if isinstance(batch, Sequences):
        if batch.segments:
            is_first = batch.segments.offsets[..., None] == 0
            by_token = by_token._replace(log_decay=jnp.where(is_first, _FORGET, by_token.log_decay))
        return recurrence.recur_from_zero(by_token, delta_rule), state
    tails, matrices, saved = state
    inputs = recurrence.RecurrenceInputs(by_token, matrices, batch.slots, batch.ragged, delta_rule)
    if batch.rollback is None:
        out, matrices = recurrence.recur(inputs, batch.backend)
    else:
        out, matrices, saved = recurrence.recur_tentatively(
            inputs, saved, batch.rollback, batch.backend
        )
    return out, RecurrentState(tails, matrices, saved)


def _taps_first(weight: jax.Array) -> jax.Array:
    return weight[:, 0].T
