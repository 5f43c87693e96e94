"""Keeps updates and adapters inside --weights-dir. It reads the file system, so it needs a thread.

Only what an update may read is checked: a trainer's folder often has other links too.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jaxllm._checks as check
from jaxllm.engine.speculative_config import METHODS
from jaxllm.files.adapters.origins import ADAPTER_FILES
from jaxllm.files.folder import (
    CONFIG_FILE,
    FORMAT_FILE,
    MODELOPT_FILE,
    SIDECAR_FILES,
    ModelFolder,
)
from jaxllm.files.gguf.header import part_names
from jaxllm.files.storage import orbax_files
from jaxllm.files.storage.atomic_folder import surviving_folder
from jaxllm.files.storage.local_files import unreadable
from jaxllm.files.storage.weight_files import INDEX_FILE
from jaxllm.server.transport.replies import ApiError

MAX_PATH_LENGTH = 4096
MAX_ENTRIES = 2**20  # without OCDBT, orbax writes a file for each chunk

_SMALL_FILES = (CONFIG_FILE, FORMAT_FILE, INDEX_FILE, MODELOPT_FILE, *SIDECAR_FILES.values())


def find_update(root: Path, relative: str, has_draft: bool = False) -> Path:
    return _confined(root, relative, "path", lambda path: _entries_read(path, has_draft))


def find_adapter(root: Path, relative: str) -> Path:
    """Status 404 has prime-rl try again, since a network's files may come late."""
    if not relative:
        raise ApiError(400, "lora_path is empty", "lora_path")
    path = _confined(root, relative, "lora_path", _adapter_entries)
    for name in ADAPTER_FILES:
        if not os.path.exists(path / name):
            raise ApiError(
                404, f"there is no adapter at {relative!r:.300}: {name} is missing", "lora_path"
            )
    return path


def _confined(
    root: Path, relative: str, param: str, entries: Callable[[Path], Iterator[Path]]
) -> Path:
    if len(relative) > MAX_PATH_LENGTH:
        raise ApiError(400, f"the path is longer than {MAX_PATH_LENGTH:,} characters", param)
    root, path = root.resolve(), check.path(param, os.path.join(root, relative))
    try:
        for count, entry in enumerate(entries(path)):
            if count > MAX_ENTRIES:
                raise ApiError(400, f"the update has more than {MAX_ENTRIES:,} files", param)
            if not Path(os.path.realpath(entry)).is_relative_to(root):
                what = "the path is" if entry == path else f"{entry.name!r} in the update leads"
                raise ApiError(403, f"{what} outside --weights-dir", param)
            if os.path.exists(entry) and not (os.path.isfile(entry) or os.path.isdir(entry)):
                raise ApiError(400, f"cannot read {entry}: it is not a regular file", param)
    except OSError as error:
        raise unreadable(path, error) from None
    return path


def _adapter_entries(path: Path) -> Iterator[Path]:
    yield path
    yield from (path / name for name in ADAPTER_FILES)


def _entries_read(path: Path, has_draft: bool) -> Iterator[Path]:
    """Each comes before anything is read from it. Some may not exist."""
    yield path
    yield (survivor := surviving_folder(path))
    if not os.path.isdir(survivor):
        yield from map(path.with_name, part_names(path.name))
        return
    if survivor.resolve().name.startswith("models--"):  # a hub's cache, which names a snapshot
        yield from (survivor / "snapshots", survivor / "refs/main")
    folder = ModelFolder(path)
    yield from _folder_entries(folder)
    if has_draft:
        for name in METHODS:  # a saved draft's subfolder has its method's name
            yield from (folder.path / name, folder.path / name / CONFIG_FILE)
            if inner := folder.subfolder(name):
                yield from _folder_entries(inner)


def _folder_entries(folder: ModelFolder) -> Iterator[Path]:
    yield folder.path
    yield from (folder.path / name for name in _SMALL_FILES)
    if folder.is_adapter():
        yield from _adapter_entries(folder.path)
        return
    if folder.has(FORMAT_FILE):
        yield from _orbax_entries(folder.path)
        return
    yield from (folder.path / name for name in folder._weight_file_names())
    if not any(folder.path.glob("*.safetensors")):  # a trainer's step, or one item of it
        for item in (folder.path, *folder.path.iterdir()):
            if os.path.lexists(item / orbax_files.METADATA_FILE):
                yield item
                yield from _orbax_entries(item)


def _orbax_entries(folder: Path) -> Iterator[Path]:
    """Links to folders are followed, as TensorStore does, but each folder is listed once."""
    has_array_folders = not os.path.exists(folder / "manifest.ocdbt")
    unseen = [
        entry
        for entry in folder.iterdir()
        if orbax_files.is_orbax_entry(entry.name) or (has_array_folders and os.path.isdir(entry))
    ]
    listed = {folder.resolve()}
    while unseen:
        yield (entry := unseen.pop())
        if os.path.isdir(entry) and (real := entry.resolve()) not in listed:
            listed.add(real)
            unseen += entry.iterdir()
