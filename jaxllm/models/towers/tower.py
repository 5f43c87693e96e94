"""What the engine knows of a tower: the part of a model that turns media into embeddings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.processor import Crop, Modality, Processor
from jaxllm.models.hf_config.config import HFConfig
from pallas_kernels.backend import Backend

PROCESSOR_FILE, PREPROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = PROCESSOR_FILE, PREPROCESSOR_FILE
_SECTIONS = {"image": "image_processor", "audio": "feature_extractor"}


class Tower(nnx.Module):
    """An encoder with its projector. Layers that can be split among devices have a `shard`."""

    buckets: tuple[int, ...]  # ascending: the sizes to which a crop is padded
    is_bidirectional = False  # whether a run of its rows sees itself both ways in the decoder

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        raise NotImplementedError

    def num_rows(self, bucket: int) -> int:
        raise NotImplementedError

    def working_bytes(self, bucket: int) -> int:
        """A generous estimate of the device memory that a call needs beside the weights."""
        raise NotImplementedError

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        """`[row, hidden]` in the model's dtype, for a padded crop and its int32 `size`.

        Padding does not reach the real rows. The rows after those may hold anything.
        """
        raise NotImplementedError

    def pad(self, crop: Crop, bucket: int) -> dict[str, np.ndarray]:
        """With zeros, at the end of every axis."""
        padded = {name: np.zeros(x.shape, x.dtype) for name, x in self.input_shapes(bucket).items()}
        for name, array in crop.arrays.items():
            padded[name][tuple(map(slice, array.shape))] = array
        return padded


@dataclass(frozen=True, eq=False)
class TowerSpec:
    """A family's tower for one modality. Both builders take the whole config, not a section."""

    modality: Modality
    section: str  # of the config. A model without it has no such tower
    build: Callable[[HFConfig, DTypeLike], Tower]
    build_processor: Callable[[HFConfig, HFConfig], Processor]  # the second is its settings
    # From each prefix under which checkpoints keep its tensors to that of their paths in the tower.
    # The first for a path is that of the published checkpoints, and the one that we save.
    prefixes: Mapping[str, str]
    unused: tuple[str, ...] = ()  # prefixes of paths whose tensors serve no purpose
    gains: tuple[str, ...] = ()  # endings of tensors that are all ones where files lack them
    # Where transformers' model differs by more than a prefix: from a published name to those of
    # the tensors that hold its rows there, in order.
    held_as: Callable[[str], tuple[str, ...]] | None = None

    def path_of(self, stored_name: str) -> str | None:
        """None for a tensor of another part of the model."""
        prefix = max((x for x in self.prefixes if stored_name.startswith(x)), key=len, default=None)
        return prefix and self.prefixes[prefix] + stored_name.removeprefix(prefix)

    def name_of(self, path: str) -> str:
        own = max((x for x in self.prefixes.values() if path.startswith(x)), key=len)
        prefix = next(stored for stored, x in self.prefixes.items() if x == own)
        return prefix + path.removeprefix(own)

    def read_processor(
        self, config: HFConfig, read_json: Callable[[str], Mapping[str, Any]]
    ) -> Processor:
        """`read_json` gives the fields of one of `PROCESSOR_FILES`, and none if it is absent."""
        shared = HFConfig(read_json(PROCESSOR_FILE))
        # transformers 5 nests what earlier versions kept in a file of its own.
        own = shared.section(_SECTIONS[self.modality]).fields or read_json(PREPROCESSOR_FILE)
        if not own:
            raise InvalidArgumentError(
                f"the model has no {PREPROCESSOR_FILE}, and no {PROCESSOR_FILE} with "
                f"{_SECTIONS[self.modality]}"
            )
        return self.build_processor(config, HFConfig(shared.fields | dict(own)))
