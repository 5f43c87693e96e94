"""Parameters that a kernel needs in another order than checkpoints have them."""

from collections.abc import Callable

import jax
from flax import nnx

from jaxllm.layers.linear import declare
from jaxllm.layers.training import read

Arrangement = Callable[[jax.Array], jax.Array]


class Rearranged(nnx.Module):
    """Users always see the checkpoint's order, which is then rearranged in every call.

    Only the engine's private copy of a model calls `rearrange`, and so pays once, when it loads.
    """

    is_rearranged = False

    def arrangements(self) -> dict[str, Arrangement]:
        """By parameter name. Each only reorders values, and keeps the first axis in one piece."""
        raise NotImplementedError

    def arranged(self, name: str) -> jax.Array:
        value = read(self, name)
        return value if self.is_rearranged else self.arrangements()[name](value)

    def rearrange(self) -> None:
        for name, arrangement in self.arrangements().items():
            shape = jax.eval_shape(arrangement, getattr(self, name).get_value())
            setattr(self, name, declare(shape.shape, shape.dtype))
        self.is_rearranged = True
