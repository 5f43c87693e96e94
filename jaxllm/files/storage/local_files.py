"""Reads local files, and says what is wrong with one that cannot be read."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import jaxllm._checks as check
from jaxllm.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_MAX_SMALL_BYTES = 256 * 2**20


def check_name(argument: str, value: Any) -> None:
    """Refuses a path or hub id that no file can have, before it reaches a system call."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(text, str):
        check.refuse(argument, "a path as text, not bytes", value)
    # Surrogates can stand for the bytes of a name that is not UTF-8.
    if "\0" in text or not (is_utf8(text) or os.path.exists(text)):
        check.refuse(argument, "free of NULs and lone surrogates", value)


def is_utf8(path: str | Path) -> bool:
    return str(path).encode(errors="replace").decode() == str(path)


def local_path(argument: str, value: Any) -> Path:
    check_name(argument, value)
    return check.path(argument, value)


def open_regular(path: Path) -> BinaryIO:
    """To open a FIFO would wait for its writer, and a device may never end."""
    if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise OSError("it is not a regular file")
    return path.open("rb")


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
        with open_regular(path) as file:
            data = file.read()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, data)
    return data


def read_into(
    array: np.ndarray, path: Path, offset: int, open_file: Callable[[Path], Any] = open_regular
) -> None:
    """Uses no memory map, which would kill the process if the file were cut short."""
    try:
        with open_file(path) as file:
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
