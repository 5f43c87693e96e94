"""What the norm of rows takes."""

from dataclasses import dataclass, field

import jax
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormInputs:
    """For `x / rms(x) * (weight + offset)`, which is computed in float32 and rounded once."""

    x: jax.Array  # [..., channel]
    weight: jax.Array | None  # [channel]
    eps: float = field(metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})
    out_dtype: DTypeLike | None = field(default=None, metadata={"static": True})  # if not that of x
