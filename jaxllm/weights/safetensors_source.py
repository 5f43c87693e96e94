"""Reads logical tensors from safetensors files."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllm.errors import CheckpointError, WeightsMissingError
from jaxllm.weights.naming import Naming, view_of

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class SafetensorsSource:
    """Checks every name, shape and dtype against the model before a value is loaded."""

    def __init__(self, files: list[Path], naming: Naming) -> None:
        self._naming, self._stamps = naming, {path: _stamp(path) for path in files}
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in files:
            self._index(path)
        for copy, original in naming.tied.items():
            self._resolve_tie(copy, original)
        if missing := [lacking for name in naming.shapes for lacking in self._missing(name)]:
            raise CheckpointError(f"the checkpoint lacks {_some_of(missing)}")

    def read(self, name: str) -> np.ndarray:
        if name not in self._locations:
            return self._stack_experts(name)
        path, stored_name = self._locations[name]
        with _open(path) as file:
            return file.get_tensor(stored_name)

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise WeightsMissingError(
                    f"{path} was changed or removed after it was loaded, so the weights cannot "
                    "be read from it again. Level 1 sleep does not need the file"
                )

    def _index(self, path: Path) -> None:
        naming = self._naming
        with _open(path) as file:
            names = {key: name for key in file.offset_keys() if (name := naming.plain_name(key))}
            shapes = {stored: naming.shape_of(name) for stored, name in names.items()}
            if unexpected := [stored for stored, shape in shapes.items() if shape is None]:
                raise CheckpointError(
                    f"{path.name} holds {_some_of(unexpected)}, which the config has no place for"
                )
            for stored, name in names.items():
                header = file.get_slice(stored)
                if header.get_dtype() not in _FLOAT_TYPES:
                    raise CheckpointError(
                        f"tensor {stored!r} is {header.get_dtype()}; quantized checkpoints are "
                        "not supported"
                    )
                if (shape := tuple(header.get_shape())) != shapes[stored]:
                    raise CheckpointError(
                        f"tensor {stored!r} has shape {shape}, but the config implies "
                        f"{shapes[stored]}"
                    )
                if name in self._locations:
                    other = self._locations[name][0]
                    raise CheckpointError(f"tensor {name!r} is in {other.name} and {path.name}")
                self._locations[name] = (path, stored)

    def _missing(self, name: str) -> Iterable[str]:
        pieces = self._naming.pieces_of.get(name, {})
        found = pieces.keys() & self._locations.keys()
        if name not in self._locations:
            return pieces.keys() - found if found else [name]
        if found:
            raise CheckpointError(f"the checkpoint has both {name!r} and {_some_of(found)}")
        return []

    def _stack_experts(self, name: str) -> np.ndarray:
        spec, pieces = self._naming.shapes[name], self._naming.pieces_of[name]
        stacked = np.empty(spec.shape, spec.dtype)
        located = sorted((*self._locations[piece], piece) for piece in pieces)
        # Opening a file means parsing a header of thousands of tensors.
        for path, group in itertools.groupby(located, key=lambda entry: entry[0]):
            with _open(path) as file:
                for _, stored_name, piece in group:
                    view_of(stacked, pieces[piece])[...] = file.get_tensor(stored_name)
        return stacked

    def _resolve_tie(self, copy: str, original: str) -> None:
        if copy not in self._locations:
            return
        if original not in self._locations:
            self._locations[original] = self._locations[copy]
        elif not np.array_equal(self.read(copy), self.read(original), equal_nan=True):
            raise CheckpointError(
                f"the config ties {copy!r} to {original!r}, but they differ. To use both, pass "
                "hf_overrides={'tie_word_embeddings': False}"
            )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"cannot read {path} ({error}). Is it incomplete, or a Git LFS pointer?"
        ) from None


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(map(repr, ordered[:3])) + more
