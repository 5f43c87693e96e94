"""A table of token vectors, which can also serve as a tied head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers import splitting
from jaxllm.layers.deferred import Input
from jaxllm.layers.linear import Matrix
from jaxllm.layers.splitting import Splitter
from jaxllm.layers.training import is_trained
from pallas_kernels.derivatives import with_derivative_of
from pallas_kernels.low_rank import adapt_rows
from pallas_kernels.packed_matmul import Packed
from pallas_kernels.rounding import fence

LOOK_UP = "look_up"  # among its `adapters`. Those of a tied head are for the product


class MediaRows(NamedTuple):
    """What towers give in place of some tokens' embeddings."""

    rows: jax.Array  # [token, hidden]; those of text may hold anything
    is_media: jax.Array  # [token]

    def over(self, embedded: jax.Array) -> jax.Array:
        return jnp.where(self.is_media[..., None], self.rows.astype(embedded.dtype), embedded)


class Embedding(Matrix):
    def __init__(self, vocab_size: int, size: int, dtype: DTypeLike, scale: float = 1.0) -> None:
        super().__init__(size, vocab_size, dtype)
        self.vocab_size, self.scale, self.is_split = vocab_size, scale, False

    def shard(self, splitter: Splitter) -> None:
        self.keep_vocabulary(splitter)
        self.is_split = True

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        """An id outside the vocabulary gives NaN, where plain indexing would pick another token."""
        if self.is_split:
            ids, is_own = splitting.own_ids(token_ids, self.out_size)
            share = jnp.where(is_own[..., None], self._look_up(ids), 0)
            embedded = _nan_outside(lax.psum(share, splitting.AXIS), token_ids, self.vocab_size)
        else:
            embedded = self._look_up(token_ids)
        if self.scale == 1:
            return embedded
        # Gemma was trained with its scale rounded like this.
        return fence(embedded * jnp.asarray(self.scale, embedded.dtype), self.backend)

    def _look_up(self, token_ids: jax.Array) -> jax.Array:
        rows = fence(self._base_rows(token_ids), self.backend)
        if LOOK_UP not in self.adapters:
            return rows
        adapted = adapt_rows(rows, token_ids, self.adapters[LOOK_UP], self.backend)
        return fence(adapted, self.backend, rows.dtype)

    def _base_rows(self, token_ids: jax.Array) -> jax.Array:
        if isinstance(weights := self.matrix(), Packed):
            rows = weights.take_rows(token_ids.ravel()).dequantize(self.dtype)
            return _nan_outside(rows.reshape(*token_ids.shape, -1), token_ids, self.out_size)
        rows = jnp.asarray(weights).at[token_ids].get(mode="fill", wrap_negative_indices=False)
        if is_trained(self) and rows.dtype != jnp.float32:
            return with_derivative_of(rows, _take_each_once(self.weight[...], token_ids))
        return rows

    def attend(self, x: Input, out_dtype: DTypeLike | None = None) -> jax.Array:
        return self._multiply(x, out_dtype)


def _take_each_once(table: jax.Array, token_ids: jax.Array) -> jax.Array:
    """Repeats are copied in float32: a frequent token's gradient has too many terms for 16 bits."""
    ids, index = token_ids.ravel(), jnp.arange(token_ids.size, dtype=jnp.int32)
    first = jnp.full_like(ids, len(ids), shape=len(table)).at[ids].min(index)[ids]
    distinct = jnp.where(first == index, ids, len(table) + index)
    rows = jnp.asarray(table).at[distinct].get(mode="fill", fill_value=0, unique_indices=True)
    return rows.astype(jnp.float32)[first.reshape(token_ids.shape)]


def _nan_outside(embedded: jax.Array, token_ids: jax.Array, vocab_size: int) -> jax.Array:
    return jnp.where(((token_ids >= 0) & (token_ids < vocab_size))[..., None], embedded, jnp.nan)
