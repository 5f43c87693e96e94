"""Ragged batches for the convolution's tests, with a NumPy float64 oracle."""

import numpy as np
import pytest

from pallas_kernels.causal_conv import ConvInputs, HeadLengths, causal_conv
from tests.kernels.common import (
    SlottedBatch,
    assert_rows_close,
    normal,
)

DECODE = ((1, 0), (1, 1), (1, 900))
MIXED = ((1, 7), (2, 0), (2, 3), (16, 0), (17, 5), (1, 0), (35, 2), (3, 9))
both_kinds = pytest.mark.parametrize("lengths", [DECODE, MIXED], ids=["decode", "mixed"])


class Problem:
    def __init__(
        self, lengths, channels, bias=True, num_taps=4, dtype="bfloat16", seed=0, head_dim=0
    ):
        """With `head_dim`, the first half of the channels has heads of length 3."""
        rng, self.dtype = np.random.default_rng(seed), dtype
        self.batch = batch = SlottedBatch(lengths, rng)
        self.x = normal(rng, dtype, batch.num_tokens, channels)
        self.taps = normal(rng, dtype, num_taps, channels, scale=0.5)
        self.bias = normal(rng, dtype, channels) if bias else None
        self.tails = normal(rng, "float32", batch.num_slots, num_taps - 1, channels)
        batch.poison([self.x], self.tails)
        # As in a layer, where other projections follow, and the result has parts.
        wider = np.pad(self.x, ((0, 0), (0, 128)), constant_values=np.nan)
        self.inputs = ConvInputs(
            wider,
            self.taps,
            self.bias,
            self.tails,
            batch.slots,
            batch.ragged,
            (channels // 2,),
            HeadLengths(head_dim, (3.0,)) if head_dim else None,
        )

    def expected(self):
        for tokens, slot, continues in self.batch.sequences():
            tail = self.tails[slot] if continues else np.zeros(self.tails.shape[1:])
            inputs = np.concatenate([tail, self.x[tokens].astype(np.float64)])
            windows = np.lib.stride_tricks.sliding_window_view(inputs, len(self.taps), axis=0)
            total = (windows * self.taps.astype(np.float64).T).sum(-1)
            total += 0 if self.bias is None else self.bias.astype(np.float64)
            out = total / (1 + np.exp(-total))
            if heads := self.inputs.heads:
                for first in range(0, out.shape[1] // 2, heads.head_dim):
                    head = out[:, first : first + heads.head_dim]
                    head *= 3 / np.sqrt((head**2).sum(axis=1, keepdims=True) + 1e-6)
            yield tokens, out, slot, inputs[-len(tail) :]

    def check(self, backend):
        parts, tails = causal_conv(self.inputs, backend)
        out, tails = np.concatenate(parts, axis=1), np.asarray(tails)
        self.batch.assert_others_untouched(self.tails, tails)
        for tokens, expected, slot, tail in self.expected():
            assert_rows_close(out[tokens], expected, self.dtype)
            np.testing.assert_array_equal(tails[slot], tail)
        return out[: self.batch.num_owned]
