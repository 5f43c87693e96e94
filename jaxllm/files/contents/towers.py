"""Opens a checkpoint's towers. Nothing that is wrong with one stops the language model."""

from collections.abc import Collection

from jaxllm.errors import CheckpointError
from jaxllm.files.adapters.adapted_folder import AdaptedFolder
from jaxllm.files.checkpoint import Checkpoint, OpenTower
from jaxllm.files.gguf.folder import GGUFFolder
from jaxllm.media.processor import Modality
from jaxllm.models import find_family
from jaxllm.models.towers.tower import TowerSpec


def open_towers(
    checkpoint: Checkpoint, modalities: Collection[Modality]
) -> tuple[Checkpoint, dict[Modality, str]]:
    """Gives a copy with those towers that can be used, and why each of the others cannot."""
    specs = {spec.modality: spec for spec in find_family(checkpoint.config).towers}
    towers, obstacles = dict[Modality, OpenTower](), dict[Modality, str]()
    name, folder = repr(checkpoint.folder.name), checkpoint.folder
    for modality in modalities:
        if isinstance(folder.base if isinstance(folder, AdaptedFolder) else folder, GGUFFolder):
            obstacles[modality] = f"{name} is read from GGUF, which has no {modality} tower"
        elif not ((spec := specs.get(modality)) and checkpoint.config.get(spec.section)):
            obstacles[modality] = f"{name} has no {modality} tower that jaxllm can run"
        else:
            try:
                towers[modality] = _open_tower(checkpoint, spec)
            except Exception as error:  # text must run, whatever the tower's config holds
                obstacles[modality] = f"the {modality} tower of {name} cannot be used: {error}"
    return checkpoint.with_towers(towers), obstacles


def _open_tower(checkpoint: Checkpoint, spec: TowerSpec) -> OpenTower:
    processor = spec.read_processor(checkpoint.config, checkpoint.folder.read_json)
    tower = OpenTower(spec, spec.build(checkpoint.config, checkpoint.dtype), processor)
    if obstacle := checkpoint.tower_misfit(tower):
        raise CheckpointError(obstacle)
    return tower
