"""Which of a folder's files hold its weights."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxllm.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
# Mistral's own layout has other tensor names. Trainers also use its name, without its config.
_NATIVE_STEM, _NATIVE_CONFIG = "consolidated", "params.json"
_PICKLE = re.compile(r"(pytorch_)?model.*\.(bin|pt|pth)")
_MAX_NAME_BYTES = 255


def indexed_files(index: Mapping[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{INDEX_FILE} has no weight_map from tensors to files")
    for tensor, name in weight_map.items():
        is_name = isinstance(name, str) and name.isprintable() and "/" not in name
        if not is_name or name in ("", ".", "..") or len(name.encode()) > _MAX_NAME_BYTES:
            raise CheckpointError(
                f"{INDEX_FILE} must map tensors to files in its own folder, but its weight_map "
                f"has {tensor!r:.80}: {name!r:.80}"
            )
    return sorted(set(weight_map.values()))


def unindexed_files(file_names: Collection[str]) -> list[str]:
    """Includes the shards that the others' names imply, so that a missing one can be named."""
    names = [
        name
        for name in file_names
        if name.endswith(".safetensors") and not name.startswith((".", "adapter_model"))
    ]
    others = [name for name in names if not name.startswith(_NATIVE_STEM)]
    if others or _NATIVE_CONFIG in file_names:
        names = others
    series = {match.groups() for match in map(_SHARD.fullmatch, names) if match}
    implied = {
        f"{stem}-{number:05}-of-{count}.safetensors"
        for stem, count in series
        if f"{stem}-00000-of-{count}.safetensors" not in names  # or the count may mean either
        for number in range(1, int(count) + 1)
    }
    return sorted(implied.union(names)) or [SINGLE_FILE]


def describe_other_weights(file_names: Collection[str]) -> str | None:
    """What to do about weights that are there in a form that we do not read."""
    for name in sorted(file_names):
        if name.startswith("adapter_model."):
            return f"{name} is an adapter, and no model of its own"
        if _PICKLE.fullmatch(name):
            return (
                f"{name} is a pickle, and those are not read. Load it with transformers, whose "
                "save_pretrained() writes safetensors"
            )
    native = min((x for x in file_names if x.startswith(_NATIVE_STEM)), default=None)
    if native and _NATIVE_CONFIG in file_names:
        return f"{native} is in its publisher's own layout; get the model in transformers' layout"
    return None
