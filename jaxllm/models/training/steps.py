"""Cuts a trainer's rows into an engine's mixed steps, over pages and slots of their own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.layers.batch import Batch, PageTable
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.state import PageSpec, SlotSpec, StateTree
from pallas_kernels.backend import Backend
from pallas_kernels.segments import Segments
from pallas_kernels.window import Window

MAX_TOKENS, MAX_SEQUENCES = 8192, 255  # of a step

# It takes a batch, the state and arrays by token, and gives the new state and arrays by token.
Step = Callable[..., tuple[StateTree, Any]]


class _Tokens(NamedTuple):
    """All rows' tokens end to end, without padding. Entries from `total` on mean nothing."""

    total: jax.Array
    places: jax.Array  # in the rows
    positions: jax.Array
    rope_positions: jax.Array
    sequences: jax.Array  # running numbers, like the next
    pages: jax.Array


@dataclass(frozen=True)
class Steps:
    """The sizes of one device's steps. Only the device knows how many steps its rows need.

    A caller's `jit` lets XLA hand a kernel a slice as a view, if its size is a multiple of 256
    bytes, and Mosaic refuses a view that starts elsewhere than at such a multiple. So inputs are
    gathered, the tokens are a multiple of 128, and the number of sequences is odd.
    """

    backend: Backend
    num_tokens: int
    num_sequences: int
    length: int  # of a row

    @staticmethod
    def of(num_rows: int, length: int, is_packed: bool, backend: Backend, most: int) -> "Steps":
        total, most = num_rows * length, min(most, MAX_TOKENS, MAX_SEQUENCES * length)
        size = -(-total // -(-total // most))
        size += -size % (128 if backend.mosaic else 16)
        num_sequences = min(size - 1, MAX_SEQUENCES, size if is_packed else num_rows | 1)
        return Steps(backend, size, num_sequences, length)

    def run(
        self,
        step: Step,
        sequences: Sequences,
        by_row: Any,
        specs: StateTree = None,
        windows: Iterable[Window] = (),
    ) -> Any:
        """The steps' results as `[row, position, ...]`, with zeros for padding."""
        tokens, shape = self._list_tokens(sequences), sequences.rope_positions.shape
        by_token = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_row)

        @jax.jit
        def from_token(start: jax.Array, state: StateTree) -> Any:
            batch = self._batch(tokens, start, windows)
            places = tokens.places.at[start + jnp.arange(self.num_tokens)].get(mode="clip")
            own = jax.tree.map(lambda x: x.at[places].get(mode="clip"), by_token)
            beyond = len(tokens.places) + jnp.arange(self.num_tokens)
            targets = jnp.where(batch.token_slots > 0, places, beyond)
            return start + batch.query_starts[-1], *step(batch, state, *own), targets

        def advance(carry: Any) -> Any:
            end, state, own, targets = from_token(*carry[:2])

            def put(whole: jax.Array, part: jax.Array) -> jax.Array:
                return whole.at[targets].set(part, mode="drop", unique_indices=True)

            return end, state, jax.tree.map(put, carry[2], own)

        # XLA would make constant zeros for all layers at once.
        zero = jnp.minimum(tokens.total, 0)
        state = jax.tree.map(lambda x: jnp.full_like(self._array(x), zero), specs)
        results = jax.tree.map(
            lambda x: jnp.full((len(tokens.places), *x.shape[1:]), zero, x.dtype),
            from_token.eval_shape(zero, state)[2],
        )
        *_, results = lax.while_loop(lambda x: x[0] < tokens.total, advance, (zero, state, results))
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)

    @property
    def _pages_per_row(self) -> int:
        return -(-self.length // self.backend.page_size)

    @property
    def _num_pages(self) -> int:
        """They are used in turn, as slots are. Only a step's first sequence has earlier ones."""
        return self._pages_per_row + self.num_tokens // self.backend.page_size + self.num_sequences

    def _array(self, spec: PageSpec | SlotSpec) -> jax.ShapeDtypeStruct:
        if isinstance(spec, SlotSpec):
            return spec.array(1 + self.num_sequences)
        return spec.array(1 + self._num_pages, self.backend)

    def _list_tokens(self, sequences: Sequences) -> _Tokens:
        segments = sequences.segments or Segments.whole(*sequences.rope_positions.shape)
        is_token = segments.is_token.ravel()
        [places] = jnp.nonzero(is_token, size=len(is_token))
        positions, rope = (x.ravel()[places] for x in (segments.offsets, sequences.rope_positions))
        numbers = (jnp.cumsum(x == 0) - 1 for x in (positions, positions % self.backend.page_size))
        return _Tokens(is_token.sum(), places, positions, rope, *numbers)

    def _batch(self, tokens: _Tokens, start: jax.Array, windows: Iterable[Window]) -> Batch:
        """Layers do not read its `token_ids`."""
        index, size = start + jnp.arange(self.num_tokens), self.num_sequences
        positions, rope, sequence, page = (x.at[index].get(mode="clip") for x in tokens[2:])
        number = jnp.where(index < tokens.total, sequence - sequence[0], size)
        query_starts = (number < jnp.arange(size + 1)[:, None]).sum(axis=1)
        counts = jnp.diff(query_starts)

        def by_token(x: jax.Array) -> jax.Array:
            return jnp.where(number < size, x, 0)

        def by_sequence(x: jax.Array) -> jax.Array:
            return jnp.where(counts > 0, x.at[query_starts[:-1]].get(mode="clip"), 0)

        first_pages = by_sequence(page - positions // self.backend.page_size)
        table = first_pages[:, None] + jnp.arange(self._pages_per_row)
        pages = PageTable(1 + table % self._num_pages, by_token(1 + page % self._num_pages))
        slots = by_token(1 + sequence % size)
        return Batch(
            token_ids=jnp.zeros_like(index),
            positions=by_token(positions),
            rope_positions=by_token(rope),
            token_slots=slots,
            query_starts=query_starts,
            kv_lens=by_sequence(positions) + counts,
            slots=by_sequence(slots),
            page_tables=dict.fromkeys(windows, pages),
            tokens_per_sequence=None,
            backend=self.backend,
        )
