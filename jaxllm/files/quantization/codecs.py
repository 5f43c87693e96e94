"""The ways in which checkpoints store codes and scales, each with its inverse."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.layers.splitting import CannotSplitError, Indices, widen


@dataclass(frozen=True)
class Codes:
    """Unsigned codes, several to a word from its lowest bits up."""

    bits: int
    transposed: bool = False  # stored `[column, row]`
    along_rows: bool = False  # a word holds neighbouring rows, not columns
    run: int = 1  # this many words hold consecutive codes in one field, before the next field
    fields: tuple[int, ...] = ()  # the field of each code, if not in order
    offset: int = 0  # added to what is stored, in the word's own width

    @property
    def keeps_rows(self) -> bool:
        return not (self.transposed or self.along_rows)

    def for_rows(self, rows: Indices, dtype: np.dtype) -> tuple["Codes", Indices]:
        if not self.along_rows:
            return self, rows
        in_word = self._shifts(dtype).size
        words = rows[:, ::in_word] // in_word
        # The vocabulary's padding repeats its last row.
        if not ((widen(words, in_word)[:, : rows.shape[1]] == rows) | (rows == rows.max())).all():
            raise CannotSplitError(f"it would part the {in_word} quantized rows that share a word")
        return self, words

    def decode(self, stored: jax.Array) -> jax.Array:
        words = stored.reshape(len(stored), -1)
        words = words.T if self.transposed != self.along_rows else words
        runs = lax.bitcast_convert_type(words, _unsigned(words.dtype))
        runs = runs.reshape(len(words), -1, 1, self.run)
        codes = (runs >> self._shifts(words.dtype)) & (2**self.bits - 1)
        codes = codes.reshape(len(words), -1) + self.offset
        return codes.T if self.along_rows else codes

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        codes, shifts = plain.T if self.along_rows else plain, self._shifts(dtype)
        codes = (codes.astype(_unsigned(dtype)) - self.offset) & (2**self.bits - 1)
        codes = jnp.pad(codes, ((0, 0), (0, -codes.shape[1] % (shifts.size * self.run))))
        placed = codes.reshape(len(codes), -1, shifts.size, self.run) << shifts
        words = reduce(or_, (placed[:, :, index] for index in range(shifts.size)))
        words = lax.bitcast_convert_type(words.reshape(len(codes), -1), dtype)
        return words.T if self.transposed != self.along_rows else words

    def _shifts(self, dtype: np.dtype) -> np.ndarray:
        fields = self.fields or range(8 * dtype.itemsize // self.bits)
        return (self.bits * np.array(fields)).astype(_unsigned(dtype)).reshape(1, 1, -1, 1)


@dataclass(frozen=True)
class Values:
    """Numbers as they are, one for each group of columns and block of rows."""

    num_blocks: int
    block_rows: int = 1
    transposed: bool = False
    keeps_rows = False

    def for_rows(self, rows: Indices, dtype: np.dtype) -> tuple["Values", Indices]:
        """Where a device's rows begin inside a block, its blocks are smaller, and repeat values."""
        blocks = rows // self.block_rows
        starts = 1 + np.flatnonzero(np.diff(blocks).any(axis=0))
        size = int(np.gcd.reduce([rows.shape[1], *starts]))
        return replace(self, num_blocks=rows.shape[1] // size, block_rows=size), blocks[:, ::size]

    def decode(self, stored: jax.Array) -> jax.Array:
        by_block = (stored.T if self.transposed else stored).reshape(self.num_blocks, -1)
        return jnp.repeat(by_block, self.block_rows, axis=0)

    def encode(self, plain: jax.Array, dtype: np.dtype) -> jax.Array:
        by_block = plain[:: self.block_rows].astype(dtype)
        return by_block.T if self.transposed else by_block


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")
