"""Histories of steps whose tokens may be taken back."""

from dataclasses import replace
from functools import partial

import numpy as np

from pallas_kernels.ragged import Ragged, Rollback
from pallas_kernels.recurrence import SavedWrites, TokenInputs

LENGTH, NUM_SEQS = 40, 3
WHOLE = ((LENGTH, 0),) * NUM_SEQS


def history(seed, width, kinds, has_drafts=True):
    """Yields each step's sequences, batch and rollback, and for each token its row in `WHOLE`.

    A token that will be rejected takes another sequence's row, and is not `is_right`.
    """
    rng, lengths = np.random.default_rng(seed), np.zeros(NUM_SEQS, np.int32)
    kept, rejected = np.zeros((2, NUM_SEQS), np.int32)
    for step, kind in enumerate(kinds):
        # Sequences join one at a time, and the last to join has a prompt to compute.
        count = min(step + 1, NUM_SEQS)
        is_decoding = lengths[:count] > 0
        most = {"decode": 1, "verify": width, "mixed": None}[kind]
        new = np.where(is_decoding, rng.integers(1, 1 + (most or width), count), most or 5)
        new[0] = new[0] if step % 2 else (most or width)
        is_tentative = is_decoding & (new > 1) & has_drafts
        right = np.where(is_tentative, rng.integers(0, new + 1), new)
        rows = [LENGTH * s + lengths[s] + np.arange(new[s]) for s in range(count)]
        is_right = np.concatenate([np.arange(new[s]) < right[s] for s in range(count)])
        rows = (np.concatenate(rows) + LENGTH * ~is_right) % (LENGTH * NUM_SEQS)
        padded = partial(pad, NUM_SEQS + 1)
        starts = np.append(0, padded(new).cumsum()).astype(np.int32)
        ragged = Ragged(starts, padded(lengths[:count] + new), most)
        rollback = Rollback(*map(padded, (kept, rejected, is_tentative, is_decoding)))
        yield count, ragged, rollback, pad((NUM_SEQS + 1) * (most or 20), rows), is_right
        lengths[:count] += right
        kept[:count], rejected[:count] = right * is_tentative, (new - right) * is_tentative


def pad(size, values):
    return np.pad(values, (0, size - len(values))).astype(np.int32)


KINDS = ("mixed", "mixed", "decode", "verify", "verify", "decode", "verify", "mixed", "verify")


def recurrence_steps(problem, width, seed, kinds, has_drafts=True):
    groups, (_, heads, value_dim, key_dim) = problem.by_token.k.shape[1], problem.states.shape
    shapes = (2 * width, groups, key_dim), (2 * width, heads), (width, heads, value_dim)
    dtypes = problem.by_token.k.dtype, np.float32, np.float32
    size = problem.batch.num_slots
    saved = SavedWrites(*map(np.full, ((size, *x) for x in shapes), [np.nan] * 3, dtypes))
    for count, ragged, rollback, rows, is_right in history(seed, width, kinds, has_drafts):
        by_token = TokenInputs(*(x[rows] for x in problem.by_token))
        slots = pad(NUM_SEQS + 1, problem.batch.slots[:count])
        inputs = replace(problem.inputs, by_token=by_token, slots=slots, ragged=ragged)
        yield inputs, saved, rollback, rows, is_right
