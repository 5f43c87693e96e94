"""Writes a whole checkpoint: in jaxllm's orbax format, or as transformers reads it."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm._reporting import format_bytes, logger, progress_bar
from jaxllm.errors import CheckpointError, EngineError, InvalidArgumentError
from jaxllm.models import find_family
from jaxllm.models.config import HFConfig
from jaxllm.weights import orbax_files, safetensors_files
from jaxllm.weights.atomic_folder import replacing, surviving_folder
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.files import is_utf8, local_path
from jaxllm.weights.folder import (
    CONFIG_FILE,
    FORMAT_FILE,
    FORMAT_VERSION,
    GENERATION_FILE,
    MODELOPT_FILE,
    TEMPLATE_FILE,
    TOKENIZER_SIDE_FILES,
    TOOL_TEMPLATE_FILE,
    ModelFolder,
)
from jaxllm.weights.naming import Naming, without_wrapper
from jaxllm.weights.source import ALL_ROWS, StoredTensor, TensorSource, array_tensor, stack_experts

SmallFiles = Mapping[str, bytes]


def small_files(
    checkpoint: Checkpoint,
    tokenizer: ModelFolder,
    chat_template: str | None = None,
    *,
    skips_unreadable: bool = False,
) -> SmallFiles:
    """Read now, since the folders may have changed by the time of a save."""
    files = checkpoint.folder.read_files([GENERATION_FILE, MODELOPT_FILE])
    for name in (None, *TOKENIZER_SIDE_FILES):  # None: whichever file has the vocabulary
        try:
            files |= tokenizer.read_files(filter(None, [name or tokenizer.vocabulary_file()]))
        except CheckpointError as error:
            if not skips_unreadable:
                raise
            logger.warning("a saved checkpoint will lack a file: %s", error)
    if chat_template is not None:
        files[TEMPLATE_FILE] = chat_template.encode()
        files.pop(TOOL_TEMPLATE_FILE, None)
    return files | {CONFIG_FILE: _to_json(checkpoint.config.fields)}


def check_target(path: Any, may_replace: bool = True) -> Path:
    target = local_path("path", path)
    if not is_utf8(target):
        raise InvalidArgumentError(f"cannot save to {str(target)!r}, which is not UTF-8")
    earlier = surviving_folder(target)
    try:
        is_taken = earlier.exists() and not (earlier.is_dir() and not any(earlier.iterdir()))
    except OSError as error:
        raise InvalidArgumentError(f"cannot save to {target}: {error}") from None
    if is_taken and not (may_replace and (earlier / FORMAT_FILE).is_file()):
        kind = "and is no jaxllm checkpoint" if may_replace else "and is not an empty folder"
        raise InvalidArgumentError(f"{target} exists {kind}, so it will not be replaced")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise InvalidArgumentError(
            f"{target} is a mount point or the working directory; save to a folder inside it"
        )
    return target


def save_orbax(target: Path, tensors: Sequence[StoredTensor], files: SmallFiles) -> None:
    if index := jax.process_index():  # where orbax would skip every array
        raise InvalidArgumentError(f"only JAX's process 0 can save, and this is process {index}")

    def write(draft: Path) -> None:
        orbax_files.write_tensors(draft, tensors)
        # Before it takes the place of one that is whole.
        if len(list(orbax_files.list_tensors(draft))) != len(tensors):
            raise OSError("orbax did not write every tensor")

    marker = _to_json({"format_version": FORMAT_VERSION, "files": sorted(files)})
    _save(target, tensors, write, {**files, FORMAT_FILE: marker})


def convert(name: str, path: str, revision: str | None, overwrite: bool) -> Path:
    """To whichever format `name` is not in. Tensors keep their dtype, and never meet a device."""
    checkpoint = Checkpoint(
        name, dtype="auto", revision=revision, hf_overrides=None, load_format="auto"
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
            files = {**files, CONFIG_FILE: _to_json(_text_only(checkpoint.config, plain))}
            if modelopt := checkpoint.folder.read_json(MODELOPT_FILE):
                files[MODELOPT_FILE] = _to_json(_with_plain_names(modelopt))
            tensors = list(_as_published(tensors, naming))

            def write(draft: Path) -> None:
                draft.mkdir()
                safetensors_files.write_tensors(draft, tensors)

            _save(target, tensors, write, files)
    return target


def _save(
    target: Path,
    tensors: Sequence[StoredTensor],
    write_tensors: Callable[[Path], None],
    files: SmallFiles,
) -> None:
    # Another model's chat template must not outlive its save, but one that the user added does.
    is_taken = os.path.isdir(surviving_folder(target))
    written_before = ModelFolder(target).read_json(FORMAT_FILE).get("files") if is_taken else None

    def is_ours(name: str) -> bool:
        listed = written_before if isinstance(written_before, list) else []
        return orbax_files.is_orbax_entry(name) or any(str(x).split("/")[0] == name for x in listed)

    try:
        with replacing(target, is_ours) as draft:
            needed, disk = sum(x.num_bytes for x in tensors), shutil.disk_usage(draft.parent)
            if disk.total and needed > disk.free:  # some network file systems report no size
                raise OSError(
                    f"it needs {format_bytes(needed)}, and the disk has {format_bytes(disk.free)}"
                )
            write_tensors(draft)
            for name, content in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                (draft / name).write_bytes(content)
    except OSError as error:
        raise EngineError(f"cannot save to {target}: {error}") from error


def _whole(
    name: str, source: TensorSource, naming: Naming, on_read: Callable[[], Any]
) -> StoredTensor:
    """With its experts stacked, if they are stored apart."""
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
        """They are written in order."""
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


def _to_json(fields: Mapping[str, Any]) -> bytes:
    """`hf_overrides` may hold NumPy's numbers, or a dtype."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    return (json.dumps(fields, indent=2, default=plain) + "\n").encode()
