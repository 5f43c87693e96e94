"""Activations in FP8, with a scale for each token and each 128 of its channels."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

GROUP = 128
TILE = 128  # of rows, to which the arrays are padded with anything
LARGEST = 448.0  # in E4M3
MIN_PEAK = 1e-10  # of a group, so that one of zeros has a scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8Rows:
    words: Any  # [row, word]: E4M3 codes, packed as the weights' are
    scales: Any  # [group, row], float32
    num_rows: int = field(metadata={"static": True})

    def __len__(self) -> int:
        return self.num_rows


def shapes(num_rows: int, num_columns: int) -> Fp8Rows:
    padded = num_rows + -num_rows % TILE
    return Fp8Rows(
        jax.ShapeDtypeStruct((padded, num_columns // 2), jnp.uint16),
        jax.ShapeDtypeStruct((num_columns // GROUP, padded), jnp.float32),
        num_rows,
    )
