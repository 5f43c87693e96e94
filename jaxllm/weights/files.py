"""Reads local files, and says what is wrong with one that cannot be read."""

import os
from pathlib import Path

import numpy as np

from jaxllm.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_MAX_SMALL_BYTES = 256 * 2**20


def is_present(path: Path) -> bool:
    """A file that is there but out of reach must not pass for an optional one that is absent."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        if os.path.islink(path):
            raise CheckpointError(
                f"{path} is a link to {os.readlink(path)}, which is not there. Copy a folder of "
                "the hub's cache with `cp -rL`, and mount the whole cache in a container"
            ) from None
        return False
    except OSError as error:
        raise unreadable(path, error) from None
    return True


def read_small_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_SMALL_BYTES:
            raise OSError(f"it is larger than {_MAX_SMALL_BYTES >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, data)
    return data


def read_into(array: np.ndarray, path: Path, offset: int) -> None:
    """Not through a memory map, which would kill the process if the file were cut short."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
                raise OSError("it ends too soon")
    except OSError as error:
        raise unreadable(path, error) from None


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer; fetch the file itself with `git lfs pull`"
        )


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"cannot read {path}: {error.strerror or error}")
