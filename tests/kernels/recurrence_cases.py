"""Ragged batches for the recurrences' tests, with a NumPy float64 oracle."""

import numpy as np

from pallas_kernels.recurrence import RecurrenceInputs, TokenInputs, recur
from tests.kernels.common import (
    SlottedBatch,
    assert_rows_close,
    normal,
)

DECODE = ((1, 0), (1, 1), (1, 900))
MIXED = ((1, 7), (62, 0), (2, 3), (1, 0), (300, 5), (18, 0), (64, 64), (3, 0))


class Problem:
    def __init__(self, lengths, shape, dtype="bfloat16", seed=0):
        groups, heads, key_dim, value_dim, self.delta_rule = shape
        rng, self.dtype = np.random.default_rng(seed), dtype
        self.batch = batch = SlottedBatch(lengths, rng)
        # Like real keys, these point much the same way, which is hard on the delta rule.
        q, k = 1 + normal(rng, "float32", 2, batch.num_tokens, groups, key_dim)
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        v = normal(rng, dtype, batch.num_tokens, heads, value_dim)
        # From heads that forget nothing to heads that forget all within a token.
        rates = np.geomspace(1e-3, 10, heads, dtype=np.float32)
        log_decay, strength = rng.random((2, batch.num_tokens, heads), np.float32)
        q, k = q.astype(v.dtype), k.astype(v.dtype)
        self.by_token = TokenInputs(q, k, v, -log_decay * rates, 0.05 + 0.95 * strength)
        self.states = normal(rng, "float32", batch.num_slots, heads, value_dim, key_dim, scale=0.1)
        batch.poison(self.by_token, self.states)
        self.inputs = RecurrenceInputs(
            self.by_token, self.states, batch.slots, batch.ragged, self.delta_rule
        )

    def run(self, backend):
        out, states = recur(self.inputs, backend)
        self.batch.assert_others_untouched(self.states, states)
        return np.asarray(out)[: self.batch.num_owned], np.asarray(states)[self.batch.used_slots]

    def expected(self):
        """Token by token, in float64."""
        q, k, v, log_decay, strength = (x.astype(np.float64) for x in self.by_token)
        q, k = (x.repeat(v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
        outs, states = [], []
        for tokens, slot, continues in self.batch.sequences():
            state = self.states[slot] if continues else np.zeros(self.states.shape[1:])
            for t in range(tokens.start, tokens.stop):
                state = state * np.exp(log_decay[t])[:, None, None]
                written = v[t, ..., None] - (state @ k[t] if self.delta_rule else 0)
                state = state + strength[t, :, None, None] * written * k[t].mT
                outs.append((state @ q[t])[..., 0])
            states.append(state)
        return np.stack(outs), np.stack(states)

    def assert_close(self, actual, expected):
        # The delta rule's scan takes each write through one more matmul, to correct it.
        is_scan = not self.batch.ragged.is_decode
        rounds = 2 if self.delta_rule and is_scan and self.dtype != "float32" else 1
        assert_rows_close(actual[0], expected[0], self.dtype, rounds)
        by_head = (states.reshape(*states.shape[:2], -1) for states in (actual[1], expected[1]))
        assert_rows_close(*by_head, self.dtype, rounds)
