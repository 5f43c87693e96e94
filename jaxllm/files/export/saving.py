"""Writes a whole checkpoint into a folder, in jaxllm's orbax format."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm._reporting import format_bytes, logger
from jaxllm.errors import CheckpointError, EngineError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.contents.pooling_files import pooling_file_names
from jaxllm.files.folder import (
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
from jaxllm.files.naming import DraftNaming
from jaxllm.files.storage import orbax_files
from jaxllm.files.storage.atomic_folder import replacing, surviving_folder
from jaxllm.files.storage.local_files import is_utf8, local_path
from jaxllm.files.tensors import StoredTensor
from jaxllm.models.towers.tower import PROCESSOR_FILES

SmallFiles = Mapping[str, bytes]
_Writer = Callable[[Path, Sequence[StoredTensor]], None]


def small_files(
    checkpoint: Checkpoint,
    tokenizer: ModelFolder,
    chat_template: str | None = None,
    *,
    skips_unreadable: bool = False,
) -> SmallFiles:
    """The files saved beside the weights. Read them early: the folders may change by a save."""
    files = checkpoint.folder.read_files([GENERATION_FILE, MODELOPT_FILE])
    # None is whichever file has the vocabulary.
    wanted = [(tokenizer, name) for name in (None, *TOKENIZER_SIDE_FILES)]
    wanted += [(checkpoint.folder, name) for name in pooling_file_names(checkpoint.folder)]
    for folder, name in wanted:
        try:
            files |= folder.read_files(filter(None, [name or folder.vocabulary_file()]))
        except CheckpointError as error:
            if not skips_unreadable:
                raise
            logger.warning("a saved checkpoint will lack a file: %s", error)
    if chat_template is not None:
        files[TEMPLATE_FILE] = chat_template.encode()
        files.pop(TOOL_TEMPLATE_FILE, None)
    return files | {CONFIG_FILE: to_json(checkpoint.as_saved(checkpoint.config).fields)}


def draft_files(checkpoint: Checkpoint) -> SmallFiles:
    """Those of the draft's subfolder, by their paths in the model's."""
    if not ((draft := checkpoint.draft) and draft.naming):
        return {}
    return {f"{draft.naming.subfolder}/{name}": data for name, data in draft.files.items()}


def processor_files(checkpoint: Checkpoint) -> SmallFiles:
    return checkpoint.folder.read_files(PROCESSOR_FILES if checkpoint.towers else ())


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


def save_orbax(
    target: Path,
    tensors: Sequence[StoredTensor],
    files: SmallFiles,
    draft: DraftNaming | None = None,
) -> None:
    """A draft's subfolder is a checkpoint of its own, which a reader without a draft never sees."""
    if index := jax.process_index():  # where orbax would skip every array
        raise InvalidArgumentError(f"only JAX's process 0 can save, and this is process {index}")
    write: _Writer = orbax_files.write_tensors
    if draft and draft.subfolder:
        inside = f"{draft.subfolder}/"
        if any(tensor.name.startswith(draft.prefix) for tensor in tensors):
            own = [name.removeprefix(inside) for name in files if name.startswith(inside)]
            files = {**files, inside + FORMAT_FILE: _marker(own)}
            write = partial(_write_with_draft, draft)
        else:
            files = {name: data for name, data in files.items() if not name.startswith(inside)}
    save_folder(target, tensors, write, {**files, FORMAT_FILE: _marker(files)})


def _marker(file_names: Iterable[str]) -> bytes:
    return to_json({"format_version": FORMAT_VERSION, "files": sorted(file_names)})


def _write_with_draft(draft: DraftNaming, folder: Path, tensors: Sequence[StoredTensor]) -> None:
    orbax_files.write_tensors(folder, [x for x in tensors if not x.name.startswith(draft.prefix)])
    own = (x for x in tensors if x.name.startswith(draft.prefix))
    renamed = [replace(x, name=x.name.removeprefix(draft.prefix + draft.root)) for x in own]
    orbax_files.write_tensors(folder / str(draft.subfolder), renamed)


def save_folder(
    target: Path,
    tensors: Sequence[StoredTensor],
    write_tensors: _Writer,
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
            write_tensors(draft, tensors)
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
    except OSError as error:
        raise EngineError(f"cannot save to {target}: {error}") from error


def to_json(fields: Mapping[str, Any]) -> bytes:
    """`hf_overrides` may hold NumPy's numbers, or a dtype."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    return (json.dumps(fields, indent=2, default=plain) + "\n").encode()
