"""Lays out a model's towers after its language model, in the same list of arrays."""

from collections.abc import Mapping
from dataclasses import replace

from jaxllm.files.checkpoint import OpenTower
from jaxllm.layers.splitting import Split
from jaxllm.media.processor import Modality
from jaxllm.models.splitting import split_tower
from jaxllm.models.towers.tower import Tower
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend


class TowerLayouts:
    """The language model's own layout stays as it is, and so do the programs made from it."""

    def __init__(
        self,
        towers: Mapping[Modality, OpenTower],
        language: WeightLayout,
        splits: Mapping[str, Split],
        backend: Backend,
        num_shards: int,
    ) -> None:
        """With `num_shards=1`, every device has each tower whole."""
        self.parts: dict[Modality, Tower] = {}  # one device's
        self.layouts: dict[Modality, WeightLayout] = {}
        self.whole, self.splits = language, dict(splits)  # for the loader
        for modality, (spec, tower, _) in towers.items():
            self.parts[modality], by_path = split_tower(tower, num_shards)
            own = WeightLayout(self.parts[modality], for_towers(backend), len(self.whole.shapes))
            self.layouts[modality], self.whole = own, self.whole.followed_by(own, spec.name_of)
            self.splits |= {spec.name_of(k): x for k, x in by_path.items() if k in own.logical}
        self.num_bytes = total_bytes([own.shapes for own in self.layouts.values()])


def for_towers(backend: Backend) -> Backend:
    """A crop runs alone, so the usual arithmetic does not depend on a batch."""
    return replace(backend, invariant=False)
