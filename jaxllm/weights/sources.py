"""Sources of logical tensors: whole, unfused, under their Hugging Face names."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllm.errors import CheckpointError, WeightsMissingError

Shapes = Mapping[str, jax.ShapeDtypeStruct]

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Older transformers saved this table, which follows from the config.
_DERIVED_SUFFIX = ".rotary_emb.inv_freq"


class TensorSource(Protocol):
    def read(self, name: str) -> np.ndarray | jax.Array: ...

    def check_unchanged(self) -> None:
        """Raises `WeightsMissingError` unless `read` still gives what it gave at first."""


class SafetensorsSource:
    """Checks every name, shape and dtype against the model before a value is loaded."""

    def __init__(self, files: list[Path], expected: Shapes, tied: Mapping[str, str]) -> None:
        self._stamps = {path: _stamp(path) for path in files}
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in files:
            self._index(path, expected, tied)
        for copy, original in tied.items():
            self._resolve_tie(copy, original)
        if missing := expected.keys() - self._locations.keys():
            raise CheckpointError(f"the checkpoint lacks {_some_of(missing)}")

    def read(self, name: str) -> np.ndarray:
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

    def _index(self, path: Path, expected: Shapes, tied: Mapping[str, str]) -> None:
        with _open(path) as file:
            names = [name for name in file.offset_keys() if not name.endswith(_DERIVED_SUFFIX)]
            if unexpected := [name for name in names if tied.get(name, name) not in expected]:
                raise CheckpointError(
                    f"{path.name} holds {_some_of(unexpected)}, which the config has no place for"
                )
            for name in names:
                header = file.get_slice(name)
                shape, wanted = tuple(header.get_shape()), expected[tied.get(name, name)].shape
                if header.get_dtype() not in _FLOAT_TYPES:
                    raise CheckpointError(
                        f"tensor {name!r} is {header.get_dtype()}; quantized checkpoints are "
                        "not supported"
                    )
                if shape != wanted:
                    raise CheckpointError(
                        f"tensor {name!r} has shape {shape}, but the config implies {wanted}"
                    )
                if name in self._locations:
                    other = self._locations[name][0]
                    raise CheckpointError(f"tensor {name!r} is in {other.name} and {path.name}")
                self._locations[name] = (path, name)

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


class RandomSource:
    """Seeded random weights, made on the device."""

    def __init__(self, expected: Shapes, seed: int) -> None:
        self._expected, self._seed = expected, seed

    def read(self, name: str) -> jax.Array:
        spec = self._expected[name]
        seed = np.uint32(zlib.crc32(f"{self._seed} {name}".encode()))
        is_norm = spec.ndim == 1 and name.endswith(".weight")
        return _uniform(seed, float(is_norm), spec.shape, spec.dtype)

    def check_unchanged(self) -> None:
        pass


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _uniform(seed: jax.Array, mean: float, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    # A matrix scaled like this keeps the size of its input, so logits stay finite at any depth.
    bound = (3 / shape[-1]) ** 0.5
    noise = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound)
    return (mean + noise).astype(dtype)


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
