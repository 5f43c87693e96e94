"""Replaces a folder so that, whenever the process dies, the old one or the new one is whole."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(target: Path, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    """Yields a path at which to make the new folder. Entries that are not ours are carried over."""
    workspace = _workspace(target)
    workspace.mkdir(parents=True, exist_ok=True)
    with (workspace / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another save to it is in progress") from None
        except OSError:  # a file system without locks
            pass
        try:
            _clean_up(target)  # after a save that was killed
            draft = workspace / "draft"
            yield draft
            _sync([*draft.rglob("*"), draft])
            if target.exists():
                _carry_over(target, draft, is_ours)
                shutil.copymode(target, draft)
            _publish(draft, target)
            _sync([target, target.parent])
        finally:
            _clean_up(target)
            shutil.rmtree(workspace, ignore_errors=True)


def surviving_folder(target: Path) -> Path:
    """`target`, unless a save died between the two renames that some file systems need."""
    earlier = _workspace(target) / "earlier"
    return earlier if not os.path.exists(target) and os.path.isdir(earlier) else target


def _workspace(target: Path) -> Path:
    return target.parent / f".{target.name}.saving"


def _publish(draft: Path, target: Path) -> None:
    if target.exists():
        if _exchange(draft, target):
            return
        target.rename(_workspace(target) / "earlier")
    draft.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step, if it can. Linux can on local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _carry_over(target: Path, draft: Path, is_ours: Callable[[str], bool]) -> None:
    for entry in target.iterdir():
        if is_ours(entry.name) or (copy := draft / entry.name).exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, copy, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(entry, copy)


def _link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, copy, follow_symlinks=False)


def _clean_up(target: Path) -> None:
    if (survivor := surviving_folder(target)) != target:
        survivor.rename(target)
    for entry in _workspace(target).iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)


def _sync(paths: list[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)
