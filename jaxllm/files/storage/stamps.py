"""Tells whether a file still holds what it held when it was opened."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxllm.files.storage.local_files import open_regular

Stamps = Mapping[Path, tuple[int, int, bytes] | None]

_NUM_SAMPLES, _SAMPLE_BYTES = 16, 4096


def stamp_files(paths: Iterable[Path]) -> Stamps:
    """Size, time and a sampled hash. Take them before the headers, so that a change shows."""
    return {path: _stamp(path) for path in paths}


def changed_file(stamps: Stamps) -> Path | None:
    return next((path for path, stamp in stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: Path) -> tuple[int, int, bytes] | None:
    """Retrained weights have the same size, and `cp -p` or an image build can fix their time."""
    try:
        with open_regular(path) as file:
            status, digest = os.fstat(file.fileno()), hashlib.sha256()
            for index in range(1, _NUM_SAMPLES + 1):
                offset = max(0, status.st_size * index // _NUM_SAMPLES - _SAMPLE_BYTES)
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, digest.digest()
