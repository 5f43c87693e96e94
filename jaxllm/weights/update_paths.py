"""Finds the weights at a path that a trainer wrote."""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp

from jaxllm.errors import CheckpointError
from jaxllm.files.adapters import origins
from jaxllm.files.folder import CONFIG_FILE, ModelFolder
from jaxllm.files.gguf.folder import GGUFFolder, is_gguf
from jaxllm.files.naming import Naming, without_variable_suffix
from jaxllm.files.opening import open_folder
from jaxllm.files.quantization.unquantized import UNQUANTIZED
from jaxllm.files.source import TensorSource
from jaxllm.files.storage import orbax_files, safetensors_files
from jaxllm.files.storage.local_files import unreadable
from jaxllm.files.storage.stamps import stamp_files
from jaxllm.files.tensors import StoredTensor, some_of
from jaxllm.weights.merge_base import adapter_update

_Keys = tuple[str, ...]

# Optimizers keep trees that have the parameters' names and shapes. Some hold the model too.
_MOMENT_KEYS = frozenset({"mu", "nu", "trace", "acc_grads", "opt_state", "optimizer_state"})
_OPTIMIZER_KEYS, _MODEL_KEYS = ("opt", "optimizer"), ("model", "target")


def open_path(path: Path, naming: Naming) -> TensorSource:
    try:
        if is_gguf(path):
            source = open_folder(GGUFFolder(path), naming)
            source.require_all()
            return source
        if path.exists() and not path.is_dir():
            if path.suffix in (".pt", ".pth", ".bin"):
                raise CheckpointError(f"{path} is a pickle; give what torch.load makes of it")
            stamps = stamp_files([path])
            return TensorSource(safetensors_files.list_tensors(path), naming, stamps)
        folder = ModelFolder(path)
        path = folder.path
        if folder.is_adapter():
            with origins.blaming(folder):
                return adapter_update(origins.from_folder(folder), naming)
        is_model = folder.is_orbax() or any(path.glob("*.safetensors"))
        if not is_model and (items := _orbax_items(path)):
            return _open_step(path, items, naming)
        source = open_folder(folder, naming)
        # transformers writes the index last, so a save that is under way looks like a part.
        if folder.has(CONFIG_FILE) or any(path.glob("*-of-*.safetensors")):
            source.require_all()
        return source
    except OSError as error:
        raise unreadable(path, error) from None


def _orbax_items(path: Path) -> list[Path]:
    if (path / orbax_files.METADATA_FILE).is_file():
        return [path]
    children = sorted(child for child in path.iterdir() if child.is_dir())
    steps = [x.name for x in children if x.name.isdecimal() or (x / orbax_files.STEP_FILE).exists()]
    if steps and not (path / orbax_files.STEP_FILE).exists():
        raise CheckpointError(f"{path} holds checkpoints; give one of them: {some_of(steps)}")
    return [child for child in children if (child / orbax_files.METADATA_FILE).is_file()]


def _open_step(step: Path, items: list[Path], naming: Naming) -> TensorSource:
    """A trainer's tree holds the model somewhere, often beside its optimizer's state."""
    if any("orbax-checkpoint-tmp" in str(item) for item in items):
        raise CheckpointError(f"orbax has not finished writing {step}")
    leaves: dict[_Keys, tuple[Path, StoredTensor]] = {}
    roots: set[_Keys] = set()
    for item in items:
        for tensor in orbax_files.list_tensors(item):
            keys = (*item.relative_to(step).parts, *without_variable_suffix(tensor.name).split("."))
            root = _model_root(keys, naming)
            if _is_optimizer_state(keys if root is None else root):
                continue
            if root is not None:
                roots.add(root)
            elif not _may_be_a_weight(keys, tensor, naming):
                continue  # a random key, a counter or a metric
            leaves[keys] = item, tensor
    if not roots:
        found = some_of(map(".".join, leaves)) or "no other weights"
        raise CheckpointError(f"{step} has none of the model's parameters; it holds {found}")
    if len(roots) > 1:
        raise CheckpointError(
            f"{step} holds a model at each of {some_of(map('.'.join, roots))}. Give the folder "
            "of one item, or restore the tree with orbax and give the part that you mean"
        )
    [root] = roots
    inside = {keys[len(root) :]: x for keys, x in leaves.items() if keys[: len(root)] == root}
    tensors = [replace(tensor, name=".".join(keys)) for keys, (_, tensor) in inside.items()]
    folders = {item for item, _ in inside.values()}
    files = [file for item in folders for file in orbax_files.files_of(item)]
    source = TensorSource(tensors, naming, stamp_files(files))
    source.require_scales()
    return source


def _may_be_a_weight(keys: _Keys, tensor: StoredTensor, naming: Naming) -> bool:
    names = (naming.plain_name(".".join(keys[depth:])) for depth in range(len(keys)))
    is_float_array = tensor.shape and jnp.issubdtype(tensor.dtype, jnp.floating)
    return bool(is_float_array) or any(naming.format_hint(name) for name in names if name)


def _model_root(keys: _Keys, naming: Naming) -> _Keys | None:
    """The shortest start of a path after which it names a parameter."""
    for depth in range(len(keys)):
        name = naming.plain_name(".".join(keys[depth:]))
        if name and (naming.shape_of(name) is not None or naming.shape_of(name + UNQUANTIZED)):
            return keys[:depth]
    return None


def _is_optimizer_state(keys: _Keys) -> bool:
    return any(
        key in _MOMENT_KEYS or (key in _OPTIMIZER_KEYS and following not in _MODEL_KEYS)
        for key, following in zip(keys, (*keys[1:], ""), strict=False)
    )
