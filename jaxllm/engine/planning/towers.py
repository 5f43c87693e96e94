"""What towers add to an engine: their buckets, their memory, and the cache of their outputs."""

from bisect import bisect_left
from collections.abc import Mapping

from flax import nnx

from jaxllm.engine.scheduling.capacity import MediaCapacity
from jaxllm.engine.scheduling.media import BLOCK_ROWS, num_blocks
from jaxllm.layers.attention import Attention
from jaxllm.layers.rope import Rope
from jaxllm.media.processor import Modality
from jaxllm.models.decoder import CausalLM
from jaxllm.models.towers.tower import Tower
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.towers import TowerLayouts

_INPUTS_IN_FLIGHT = 4  # as many of the largest crop as two steps can have rows for


def tower_buckets(tower: Tower, max_model_len: int) -> list[int]:
    """The tower's buckets, without those that only an item longer than the context would need."""
    return list(tower.buckets[: bisect_left(tower.buckets, max_model_len, key=tower.num_rows) + 1])


class TowerCosts:
    def __init__(self, towers: TowerLayouts, model: CausalLM, max_model_len: int) -> None:
        parts: Mapping[Modality, Tower] = towers.parts
        largest = [(x, tower_buckets(x, max_model_len)[-1]) for x in parts.values()]
        self._max_rows = max(x.num_rows(n) for x, n in largest)
        self.working_bytes = max(
            x.working_bytes(n) + _INPUTS_IN_FLIGHT * total_bytes(x.input_shapes(n))
            for x, n in largest
        )
        ropes = (
            x.config.rope for _, x in nnx.iter_modules(model.model) if isinstance(x, Attention)
        )
        self._has_rope_axes = any(isinstance(rope, Rope) and rope.axes for rope in ropes)
        self._has_whole_spans = any(x.is_bidirectional for x in parts.values())
        self._block_bytes = BLOCK_ROWS * model.hidden_size * model.dtype.itemsize

    def capacity(self, max_num_batched_tokens: int) -> MediaCapacity:
        """The cache holds the largest crop, and a step's rows beside it."""
        count = num_blocks(self._max_rows) + num_blocks(max_num_batched_tokens)
        return MediaCapacity(count, self._has_rope_axes, self._has_whole_spans)

    def cache_bytes(self, max_num_batched_tokens: int) -> int:
        return (1 + self.capacity(max_num_batched_tokens).num_blocks) * self._block_bytes
