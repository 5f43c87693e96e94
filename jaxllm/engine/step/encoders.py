"""The programs that run towers, and write their rows into the cache of encoder outputs."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.planning.towers import tower_buckets
from jaxllm.engine.scheduling.media import BLOCK_ROWS, PlacedCrop, num_blocks
from jaxllm.engine.step.compiler import ENCODE, Compiler, Key
from jaxllm.engine.step.warm_up import Buckets
from jaxllm.runtime.devices import Input, Program
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.towers import TowerLayouts, for_towers
from pallas_kernels.backend import Backend


class Encode(NamedTuple):
    program: str
    bucket: int
    arrays: Mapping[str, np.ndarray]  # padded
    size: int
    blocks: np.ndarray  # that take its rows; those of padding are 0


class Encoders:
    def __init__(
        self,
        towers: TowerLayouts,
        cache: jax.ShapeDtypeStruct,
        max_model_len: int,
        backend: Backend,
        compiler: Compiler,
    ) -> None:
        self._towers: Mapping[Any, Any] = towers.parts
        self._compiler, self.buckets = compiler, dict[str, Buckets]()
        for modality, tower in towers.parts.items():
            sizes, name = tower_buckets(tower, max_model_len), ENCODE + modality
            programs = {size: [(name, size)] for size in sizes}
            # A larger bucket would round a crop's rows differently.
            self.buckets[modality] = Buckets(programs, compiler, needs_all=backend.invariant)
            layout = towers.layouts[modality]
            compiler.add(self._programs(modality, layout, cache, for_towers(backend)))

    def is_ready(self) -> bool:
        """Whether any crop can run without a step waiting for the background's compiling."""
        return all(own.has_enough() for own in self.buckets.values())

    def call(self, placed: PlacedCrop, blocks: list[int]) -> Encode:
        tower, name, crop = self._towers[placed.modality], ENCODE + placed.modality, placed.crop
        bucket = self.buckets[placed.modality].pick(crop.size)
        self._compiler.compile([(name, bucket)])
        padded = np.zeros(num_blocks(tower.num_rows(bucket)), np.int32)
        padded[: len(blocks)] = blocks
        return Encode(name, bucket, tower.pad(crop, bucket), crop.size, padded)

    def _programs(
        self, modality: str, layout: WeightLayout, cache: jax.ShapeDtypeStruct, backend: Backend
    ) -> Iterator[tuple[Key, Program]]:
        tower = self._towers[modality]
        for bucket in self.buckets[modality].sizes:
            blocks = jax.ShapeDtypeStruct((num_blocks(tower.num_rows(bucket)),), jnp.int32)
            inputs = {
                "weights": layout.as_input(),
                "media": Input(cache, is_donated=True),
                "arrays": Input(tower.input_shapes(bucket)),
                "size": Input(jax.ShapeDtypeStruct((), jnp.int32)),
                "blocks": Input(blocks),
            }
            yield (ENCODE + modality, bucket), Program(partial(_encode, layout, backend), inputs)


def _encode(
    layout: WeightLayout,
    backend: Backend,
    weights: list[jax.Array],
    media: jax.Array,
    arrays: Mapping[str, jax.Array],
    size: jax.Array,
    blocks: jax.Array,
) -> jax.Array:
    rows = layout.bind(weights)(arrays, size, backend).astype(media.dtype)
    rows = jnp.pad(rows, [(0, -len(rows) % BLOCK_ROWS), (0, 0)])
    # Padding is dropped, since a GPU's 16-bit stores are slow unless their places are unique.
    places = jnp.where(blocks > 0, blocks, len(media) + jnp.arange(len(blocks)))
    by_block = rows.reshape(len(blocks), BLOCK_ROWS, -1)
    return media.at[places].set(by_block, mode="drop", unique_indices=True)
