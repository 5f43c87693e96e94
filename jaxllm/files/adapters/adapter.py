"""A LoRA adapter in the model's own terms, wherever it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

Array = np.ndarray | jax.Array


class LowRank(NamedTuple):
    """It adds `scale * b @ a` to a matrix `[(expert,) out, in]`.

    An embedding is `[vocabulary, hidden]`, as a head is. The outputs of `gate_up_proj` are in the
    model's order, so gpt-oss's are interleaved. Arrays are floats of 16 or 32 bits.
    """

    a: Array  # [(expert,) rank, in]
    b: Array  # [(expert,) out, rank]
    scale: float
    # DoRA's norms of the sum: [(expert,) out], or an embedding's [in].
    magnitude: Array | None = None
    # `a` is [in, rank] and `b` [rank, out], as in Flax. Only a device's arrays are left so, since
    # a program that reads them turns them for nothing.
    is_transposed: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[-1 if self.is_transposed else -2]

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.a, self.b) if self.magnitude is None else (self.a, self.b, self.magnitude)

    def upright(self) -> "LowRank":
        if not self.is_transposed:
            return self
        return self._replace(a=self.a.mT, b=self.b.mT, is_transposed=False)


@dataclass(frozen=True)
class Adapter:
    """NumPy's arrays are its own. A device's are borrowed: a trainer may soon donate them."""

    # By the path of a `Matrix`, like `model.layers.0.mlp.up_proj`, or of stacked experts, like
    # `model.layers.0.mlp.experts.down_proj`. The head is `lm_head`, even where it is tied.
    matrices: Mapping[str, LowRank]
    digest: bytes  # equal digests mean equal content; a device's arrays get a new one each time

    @property
    def rank(self) -> int:
        return max(x.rank for x in self.matrices.values())

    @property
    def num_bytes(self) -> int:
        return sum(array.nbytes for x in self.matrices.values() for array in x.arrays)

    @property
    def is_borrowed(self) -> bool:
        return any(isinstance(y, jax.Array) for x in self.matrices.values() for y in x.arrays)

    def on_host(self) -> "Adapter":
        """The same adapter with nothing borrowed, which can be kept or pickled."""
        if not self.is_borrowed:
            return self
        fetched = jax.device_get({path: x.arrays for path, x in self.matrices.items()})
        matrices = {}
        for path, x in self.matrices.items():
            # On a CPU the fetched arrays are only views.
            a, b, *magnitude = (np.array(array) for array in fetched[path])
            matrices[path] = x._replace(a=a, b=b, magnitude=next(iter(magnitude), None)).upright()
        return replace(self, matrices=matrices)
