"""Converts a checkpoint between jaxllm's orbax format and the one that transformers reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm._reporting import logger, progress_bar
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.contents.towers import open_towers
from jaxllm.files.export import published_config
from jaxllm.files.export.saving import (
    SmallFiles,
    check_target,
    processor_files,
    save_folder,
    save_orbax,
    small_files,
    to_json,
)
from jaxllm.files.folder import CONFIG_FILE, MODELOPT_FILE
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.files.storage import safetensors_files
from jaxllm.files.tensors import ALL_ROWS, StoredTensor, array_tensor, stack_experts
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig


def convert(name: str, path: str, revision: str | None, overwrite: bool) -> Path:
    """Writes whichever format `name` is not in. Tensors keep their dtype, and stay on the host."""
    checkpoint = Checkpoint(
        name,
        dtype="auto",
        revision=revision,
        hf_overrides=None,
        load_format="auto",
        keeps_dtypes=True,
    )
    to_orbax = not checkpoint.folder.is_orbax()
    target = check_target(path, may_replace=to_orbax and overwrite)
    if not to_orbax and checkpoint.scheme and checkpoint.scheme.method == "gguf":
        raise InvalidArgumentError(f"{name!r} holds GGUF's blocks, which transformers cannot load")
    checkpoint = _with_towers(checkpoint)
    source, naming = checkpoint.open_tensors(0), checkpoint.naming
    files = {**small_files(checkpoint, checkpoint.folder), **processor_files(checkpoint)}
    with progress_bar("Converting", len(naming.shapes), "tensor", show=True) as bar:
        tensors = [_whole(logical, source, naming, bar.update) for logical in naming.shapes]
        if to_orbax:
            save_orbax(target, tensors, files)
        else:
            files |= _published_configs(checkpoint, tensors)
            tensors = list(_as_published(tensors, naming))
            if checkpoint.towers:
                rename = partial(published_config.wrapped_name, checkpoint)
                tensors = [replace(tensor, name=rename(tensor.name)) for tensor in tensors]
            save_folder(target, tensors, safetensors_files.write_tensors, files)
    return target


def _with_towers(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    if config.language_model() is config:
        return checkpoint
    checkpoint.list_stored()  # so that a tower is judged by its tensors, and not by an index
    wanted = [spec.modality for spec in find_family(config).towers if config.get(spec.section)]
    checkpoint, obstacles = open_towers(checkpoint, wanted if checkpoint.has_head else ())
    for obstacle in obstacles.values():
        logger.warning("%s", obstacle)
    if not checkpoint.towers:
        logger.warning("only the language model of this multimodal model is converted")
    return checkpoint


def _published_configs(checkpoint: Checkpoint, tensors: Sequence[StoredTensor]) -> SmallFiles:
    files = {}
    if checkpoint.towers:
        fields = published_config.with_towers(checkpoint)
    else:
        fields = published_config.text_only(checkpoint.config)
        if modelopt := checkpoint.folder.read_json(MODELOPT_FILE):
            files[MODELOPT_FILE] = to_json(published_config.with_plain_names(modelopt))
    fields.pop("torch_dtype", None)
    plain = (tensor for tensor in tensors if tensor.name not in checkpoint.naming.fields)
    fields["dtype"] = max(plain, key=lambda x: x.num_bytes).dtype.name
    return files | {CONFIG_FILE: to_json(checkpoint.as_saved(HFConfig(fields)).fields)}


def _whole(
    name: str, source: TensorSource, naming: Naming, on_read: Callable[[], Any]
) -> StoredTensor:
    """The whole parameter, with its experts stacked if they are stored apart."""
    tensor = source.tensors.get(name) or stack_experts(name, source.tensors, naming)

    def read_and_count(_rows: slice) -> np.ndarray:
        on_read()
        return tensor.read(ALL_ROWS)

    return StoredTensor(name, tensor.shape, tensor.dtype, read_and_count, tensor.origin, False)


def _as_published(tensors: Sequence[StoredTensor], naming: Naming) -> Iterator[StoredTensor]:
    """Other readers know quantized experts only apart, and want the constants too."""
    for tensor in tensors:
        pieces = naming.pieces_of.get(tensor.name) if tensor.name in naming.fields else None
        if pieces:
            yield from _unstack(tensor, pieces, naming)
        else:
            yield tensor
    for name, value in naming.constants.items():
        if name not in naming.shapes:
            yield array_tensor(name, value, "the config")


def _unstack(stacked: StoredTensor, pieces: list[str], naming: Naming) -> Iterator[StoredTensor]:
    held: list[np.ndarray] = []

    def read(name: str, _rows: slice) -> np.ndarray:
        """The pieces are read in order, so the stack is held from the first to the last."""
        held[:] = held or [stacked.read(ALL_ROWS)]
        piece, values = naming.pieces[name], held.pop() if name == pieces[-1] else held[0]
        return values[piece.expert, piece.part]

    for name in pieces:
        yield replace(stacked, name=name, shape=stacked.shape[2:], read=partial(read, name))
