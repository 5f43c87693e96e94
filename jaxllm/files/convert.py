"""Converts a checkpoint between jaxllm's orbax format and the one that transformers reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm._reporting import logger, progress_bar
from jaxllm.errors import InvalidArgumentError
from jaxllm.files import safetensors_files
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.folder import CONFIG_FILE, MODELOPT_FILE
from jaxllm.files.naming import Naming, without_wrapper
from jaxllm.files.saving import check_target, save_folder, save_orbax, small_files, to_json
from jaxllm.files.source import ALL_ROWS, StoredTensor, TensorSource, array_tensor, stack_experts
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
    source, naming = checkpoint.open_tensors(0), checkpoint.naming
    files = small_files(checkpoint, checkpoint.folder)
    if checkpoint.config.language_model() is not checkpoint.config:
        logger.warning("only the language model of this multimodal model is converted")
    with progress_bar("Converting", len(naming.shapes), "tensor", show=True) as bar:
        tensors = [_whole(logical, source, naming, bar.update) for logical in naming.shapes]
        if to_orbax:
            save_orbax(target, tensors, files)
        else:
            plain = [tensor for tensor in tensors if tensor.name not in naming.fields]
            config = checkpoint.as_saved(HFConfig(_text_only(checkpoint.config, plain)))
            files = {**files, CONFIG_FILE: to_json(config.fields)}
            if modelopt := checkpoint.folder.read_json(MODELOPT_FILE):
                files[MODELOPT_FILE] = to_json(_with_plain_names(modelopt))
            tensors = list(_as_published(tensors, naming))
            save_folder(target, tensors, safetensors_files.write_tensors, files)
    return target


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


def _text_only(config: HFConfig, tensors: Sequence[StoredTensor]) -> dict[str, Any]:
    """The config under which transformers expects just these tensors."""
    family, inner = find_family(config), config.language_model()
    fields = dict(inner.fields)
    if inner is not config:
        shared = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")
        fields |= {name: config.get(name) for name in shared if config.get(name) is not None}
        text_types = (name for name in family.model_types if name.endswith("_text"))
        fields["model_type"] = next(text_types, family.model_types[0])
    fields["architectures"] = [name for name in family.architectures if name.endswith("CausalLM")]
    fields.pop("torch_dtype", None)
    if fields.get("quantization_config"):
        fields["quantization_config"] = _with_plain_names(fields["quantization_config"])
    return fields | {"dtype": max(tensors, key=lambda x: x.num_bytes).dtype.name}


def _with_plain_names(value: Any) -> Any:
    """A quantization config names modules, and they have lost their wrapper's prefix."""
    if isinstance(value, dict):
        return {_with_plain_names(key): _with_plain_names(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_names, value))
    if isinstance(value, str):
        kind = "re:" if value.startswith("re:") else ""
        return kind + without_wrapper(value.removeprefix(kind))
    return value
