"""What the choice of experts takes."""

from dataclasses import dataclass, field

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TopKInputs:
    weights: jax.Array  # [..., expert], float32
    num_choices: int = field(metadata={"static": True})
    scores: jax.Array | None = None  # like the weights; they decide, if the weights do not
    softmax: bool = field(default=False, metadata={"static": True})  # of the chosen weights
