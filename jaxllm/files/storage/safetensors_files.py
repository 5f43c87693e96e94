"""Reads and writes safetensors files."""

import json
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxllm.errors import CheckpointError
from jaxllm.files.storage.local_files import open_regular, read_into, refuse_lfs_pointer, unreadable
from jaxllm.files.storage.weight_files import INDEX_FILE, SINGLE_FILE
from jaxllm.files.tensors import ALL_ROWS, StoredTensor

_DTYPES = {
    **{"BF16": jnp.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"},
    **{"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2},
    **{"U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"},
}
_HEADER_LENGTH = struct.Struct("<Q")
_SHARD_BYTES = 2**31  # a shard is in memory while it is written


def list_tensors(path: Path) -> Iterator[StoredTensor]:
    """The library checks the file. It reads under the GIL, so the values are read without it."""
    try:
        with open_regular(path) as file:  # first, since the library takes any failure for absence
            refuse_lfs_pointer(path, start := file.read(64))
            with safe_open(path, framework="numpy") as checked:
                names = checked.offset_keys()
            [length] = _HEADER_LENGTH.unpack_from(start)
            file.seek(_HEADER_LENGTH.size)
            header = json.loads(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from None
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is incomplete, or not a safetensors file ({error}). Download or copy it again"
        ) from None
    for name in names:
        shape, dtype = tuple(header[name]["shape"]), header[name]["dtype"]
        dtype = np.dtype(_DTYPES[dtype]) if dtype in _DTYPES else dtype
        offset = _HEADER_LENGTH.size + length + header[name]["data_offsets"][0]
        read = partial(_read_rows, path, offset, shape, dtype)
        yield StoredTensor(name, shape, dtype, read, path.name)


def write_tensors(folder: Path, tensors: Sequence[StoredTensor]) -> None:
    """Writes shards with an index, as transformers does."""
    folder.mkdir(exist_ok=True)
    shards: list[list[StoredTensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.num_bytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(tensor)
        room -= tensor.num_bytes
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE_FILE
        values = {tensor.name: np.asarray(tensor.read(ALL_ROWS), order="C") for tensor in shard}
        try:
            save_file(values, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(error) from error
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        file_of |= dict.fromkeys(values, name)
        del values
    if shards[1:]:
        total = sum(tensor.num_bytes for tensor in tensors)
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _read_rows(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, rows: slice
) -> np.ndarray:
    start, stop, _ = rows.indices(shape[0] if shape else 1)
    values = np.empty((stop - start, *shape[1:]), dtype)
    read_into(values, path, offset + start * values.strides[0])
    return values if shape else values.reshape(())
