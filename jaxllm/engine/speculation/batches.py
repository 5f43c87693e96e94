"""Turns a batch as the host planned it into the one that runs, with the help of the `Ledger`.

The host places a chunk as if the step in flight accepts all of its drafts, and leaves the new
drafts blank. The page tables need no correction: they only reach a little further than needed.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxllm.engine.sampling.settings import SETTINGS
from jaxllm.engine.step.inputs import HostBatch, StepInput
from jaxllm.layers.batch import Batch, PageTable
from jaxllm.layers.ledger import Ledger
from jaxllm.layers.proposer import Step
from pallas_kernels.ragged import Rollback
from pallas_kernels.window import Window

_FIRST, _DECODING, _PROVISIONAL = 1, 2, 4
_POSITION = (SETTINGS.names or ()).index("position")


def flags_input(num_seqs: int) -> StepInput:
    return StepInput((num_seqs,), _flags)


def _flags(batch: HostBatch) -> list[int]:
    return [
        _FIRST * x.is_first + _DECODING * x.is_decoding + _PROVISIONAL * x.is_provisional
        for x in batch.chunks
    ]


def moved_back(settings: Array, shifts: Array) -> Array:
    """`settings` has equally many rows for each entry of `shifts`."""
    return settings.at[:, _POSITION].subtract(shifts.repeat(len(settings) // len(shifts)))


class SettledBatch:
    def __init__(self, planned: Batch, flags: Array, ledger: Ledger) -> None:
        self._ledger, slots, self._is_first = ledger, planned.slots, flags & _FIRST > 0
        self._starts, self._ends = planned.query_starts[:-1], planned.query_starts[1:]
        is_decoding = flags & _DECODING > 0
        kept, self._rejected = jnp.where(is_decoding[:, None], ledger.counts[slots], 0).T
        self.shifts = jnp.where(flags & _PROVISIONAL > 0, self._rejected, 0)
        self._num_drafts = jnp.where(is_decoding, self._ends - self._starts - 1, 0)

        by_slot = jnp.zeros(len(ledger.counts), jnp.int32).at[slots].set(jnp.arange(len(slots)))
        self._owners, self._is_live = by_slot[planned.token_slots], planned.token_slots > 0
        self._offsets = jnp.arange(len(self._owners)) - self._starts[self._owners]
        positions = jnp.where(self._is_live, planned.positions - self.shifts[self._owners], 0)
        drafts = ledger.tokens.at[planned.token_slots, self._offsets].get(mode="clip")
        is_draft = self._is_live & is_decoding[self._owners] & (self._offsets > 0)
        last_tokens = planned.token_ids.at[self._starts[self._owners]].get(mode="clip")
        drafts = jnp.where(drafts >= 0, drafts, last_tokens)  # a missing one needs some token
        is_tentative = (self._num_drafts > 0).astype(jnp.int32)
        self.batch = replace(
            planned,
            token_ids=jnp.where(is_draft, drafts, planned.token_ids),
            positions=positions,
            rope_positions=positions,
            kv_lens=planned.kv_lens - self.shifts,
            page_tables=self._tables(planned, positions, self._is_live),
            rollback=Rollback(kept, self._rejected, is_tentative, is_decoding.astype(jnp.int32)),
        )

    def last_tokens(self) -> Batch:
        """A decode batch of each sequence's first token."""
        batch, is_live = self.batch, self.batch.slots > 0
        assert batch.rollback is not None

        def first(by_token: Array) -> Array:
            return jnp.where(is_live, by_token.at[self._starts].get(mode="clip"), 0)

        positions, tables = first(batch.positions), batch.page_tables.items()
        return replace(
            batch,
            token_ids=first(batch.token_ids),
            positions=positions,
            rope_positions=positions,
            token_slots=batch.slots,
            query_starts=jnp.minimum(jnp.arange(len(is_live) + 1), is_live.sum()),
            kv_lens=positions + is_live,
            page_tables={window: x._replace(by_token=first(x.by_token)) for window, x in tables},
            tokens_per_sequence=1,
            rollback=batch.rollback._replace(is_tentative=jnp.zeros_like(positions)),
        )

    def features_before(self) -> Array | None:
        """For each sequence, the features of the token before its chunk."""
        if (features := self._ledger.features) is None:
            return None
        latest = features[self.batch.slots, features.shape[1] - 1 - self._rejected]
        return jnp.where(((self.batch.slots > 0) & ~self._is_first)[:, None], latest, 0)

    def step(self, features: Array | None) -> Step:
        batch, is_start, previous = replace(self.batch, taps={}), self._offsets == 0, None
        positions = jnp.maximum(batch.positions - 1, 0)
        has_page = self._is_live & ~(is_start & self._is_first[self._owners])
        shifted = replace(
            batch,
            positions=positions,
            rope_positions=positions,
            page_tables=self._tables(batch, positions, has_page),
        )
        if features is not None and (before := self.features_before()) is not None:
            previous = jnp.where(is_start[:, None], before[self._owners], jnp.roll(features, 1, 0))
        return Step(batch, features, shifted, previous)

    def ledger_after(self, features: Array | None) -> Ledger:
        """It counts every token as kept. If there are drafts, the sampler corrects that."""
        ledger, slots = self._ledger, self.batch.slots
        kept = jnp.where(self._num_drafts > 0, self._num_drafts + 1, 0)
        counts = jnp.stack([kept, jnp.zeros_like(kept)], axis=1)
        ledger = ledger._replace(counts=ledger.counts.at[slots].set(counts))
        if features is None or (before := self.features_before()) is None:
            return ledger
        count = 1 if self.batch.tokens_per_sequence == 1 else ledger.features.shape[1]
        tokens = self._ends[:, None] + jnp.arange(-count, 0)
        is_new = (tokens >= self._starts[:, None])[..., None]
        latest = jnp.where(is_new, features.at[tokens].get(mode="clip"), before[:, None])
        # Padding is dropped, since a GPU's 16-bit stores are slow unless their places are unique.
        places = jnp.where(slots > 0, slots, len(ledger.features) + jnp.arange(len(slots)))
        stored = ledger.features.at[places, -count:].set(latest, mode="drop", unique_indices=True)
        return ledger._replace(features=stored)

    def sampled_tokens(self, width: int) -> Array:
        """Indices of `width` for each sequence: its last token, its drafts, and then repeats."""
        first = (self._ends - 1 - self._num_drafts)[:, None]
        return jnp.minimum(first + jnp.arange(width), self._ends[:, None] - 1).ravel()

    def _tables(self, batch: Batch, positions: Array, has_page: Array) -> dict[Window, PageTable]:
        place = self._owners, positions // batch.backend.page_size
        return {
            window: table._replace(by_token=jnp.where(has_page, table.by_sequence[place], 0))
            for window, table in batch.page_tables.items()
        }
