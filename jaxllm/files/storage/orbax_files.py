"""Reads and writes the arrays of an orbax checkpoint, a few at a time."""

import json
import logging
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from jaxllm.errors import CheckpointError
from jaxllm.files.storage.local_files import is_utf8, read_small_file
from jaxllm.files.tensors import ALL_ROWS, StoredTensor
from jaxllm.runtime.threads import executors_take_work

METADATA_FILE = "_METADATA"
STEP_FILE = "_CHECKPOINT_METADATA"  # beside a checkpoint's items, or in its only one

_ENTRIES = re.compile(
    r"d|manifest\.ocdbt|ocdbt\.process_\d+|_(CHECKPOINT_)?METADATA|_sharding|array_metadatas"
    r"|commit_success\.txt"
)
_ARRAY_TYPES = ("jax.Array", "np.ndarray")
_CHUNK_BYTES = 2**22
_BATCH_BYTES = 2**29
_MAX_BAND_BYTES = 2**26


def list_tensors(folder: Path) -> Iterator[StoredTensor]:
    """Reads with TensorStore, as orbax's guide to its format does: orbax restores whole arrays.

    A tensor's name is its path in the tree, joined with dots.
    """
    if not is_utf8(folder):
        raise CheckpointError(f"cannot read {str(folder)!r}: orbax needs a path that is UTF-8")
    metadata, names = _read_metadata(folder)
    _refuse_special_files(folder)
    try:
        context = ts.Context({"cache_pool#index": {"total_bytes_limit": 2**24}})
        opening = [
            ts.open(_spec(folder, name, metadata), read=True, context=context) for name in names
        ]
        stores = [future.result() for future in opening]
    except (ValueError, TypeError, RuntimeError) as error:
        raise _unreadable(folder, error) from None
    for name, store in zip(names, stores, strict=True):
        dtype, chunk = store.dtype.numpy_dtype, store.chunk_layout.read_chunk.shape or (1,)
        band_bytes = (chunk[0] or 1) * math.prod(store.shape[1:]) * dtype.itemsize
        read = partial(_read_rows, folder, store)
        in_parts = band_bytes <= _MAX_BAND_BYTES
        yield StoredTensor(name, store.shape, dtype, read, str(folder), in_parts)


def files_of(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and _is_orbax(path, folder)]


def is_orbax_entry(name: str) -> bool:
    """Whether orbax may have put this in a checkpoint's folder."""
    return bool(_ENTRIES.fullmatch(name))


def write_tensors(folder: Path, tensors: Sequence[StoredTensor]) -> None:
    """Writes a flat dict of NumPy arrays, which restores on a machine with any devices."""
    _require_executors()
    try:
        with _without_wildcards(folder) as path, _unconfigured_logging_kept():
            _save_with_orbax(path, tensors)
    except ValueError as error:  # how TensorStore reports a full disk
        if type(error) is not ValueError:
            raise
        raise OSError(_without_details(error)) from error
    except RuntimeError:
        _require_executors()  # the main thread may have returned meanwhile
        raise
    # Checked before it takes the place of a checkpoint that is whole.
    if len(list(list_tensors(folder))) != len(tensors):
        raise OSError("orbax did not write every tensor")


def _require_executors() -> None:
    if not executors_take_work():
        raise OSError(
            "Python is shutting down, and no longer runs the thread pools that orbax needs. Save "
            "before the main thread returns and not in atexit; join a thread that saves"
        )


def _read_metadata(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The metadata, and the names of the arrays."""
    data = read_small_file(folder / METADATA_FILE)
    try:
        metadata = json.loads(data)
        return metadata, [
            ".".join(str(key["key"]) for key in entry["key_metadata"])
            for entry in metadata["tree_metadata"].values()
            if entry["value_metadata"]["value_type"] in _ARRAY_TYPES
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _unreadable(folder / METADATA_FILE, error) from None


def _refuse_special_files(folder: Path) -> None:
    """TensorStore would wait for ever on a FIFO."""
    for path in folder.rglob("*"):
        if _is_orbax(path, folder) and path.exists() and not (path.is_file() or path.is_dir()):
            raise CheckpointError(f"cannot read {path}: it is not a regular file")


def _save_with_orbax(folder: Path, tensors: Sequence[StoredTensor]) -> None:
    import orbax.checkpoint as ocp  # takes half a second, and only saving needs it

    def start_opening(tensor: StoredTensor, info: Any, options: Any) -> Any:
        values = np.asarray(tensor.read(ALL_ROWS))
        shapes, uses_ocdbt = (values.shape, values.shape), info.is_ocdbt_checkpoint
        spec = ocp.type_handlers.get_json_tspec_write(
            info, uses_ocdbt, *shapes, values.dtype, process_index=0, arg=options
        )
        opening = ts.open(spec, create=True, open=True, dtype=values.dtype, context=info.ts_context)
        return opening, values

    class InBatches(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            """Reads tensors as they are written, so that the model is never in memory at once."""
            for span in _batches(values):
                _write_all(list(map(start_opening, values[span], infos[span], args[span])))
            return []

    registry = ocp.type_handlers.create_type_handler_registry(
        (StoredTensor, InBatches()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # or orbax warns
    )
    # Or it would wait for the other processes of a distributed trainer.
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    # Trained weights hardly compress, and would be slower to read.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, type_handler_registry=registry, multiprocessing_options=alone
    )
    tree = {tensor.name: tensor for tensor in tensors}
    save_args = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
    checkpointer.save(folder, ocp.args.PyTreeSave(tree, save_args=save_args))


def _write_all(openings: list[tuple[Any, np.ndarray]]) -> None:
    """Waits for all even if one fails, or they would go on writing to a folder being removed."""
    pending = [opening for opening, _ in openings]
    try:
        for opening, values in openings:
            write = opening.result().write(values, can_reference_source_data_indefinitely=True)
            write.commit.force()
            pending.append(write.commit)
    finally:
        failures = [future.exception() for future in pending]
    if failure := next(filter(None, failures), None):
        raise failure


@contextmanager
def _unconfigured_logging_kept() -> Iterator[None]:
    """Orbax logs through absl, which calls `logging.basicConfig` if the root has no handler.

    The application's own call would then do nothing. A stand-in, for this long, prevents that.
    """
    stand_in = logging.StreamHandler()
    stand_in.addFilter(lambda _: logging.root.handlers == [stand_in])
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


@contextmanager
def _without_wildcards(folder: Path) -> Iterator[Path]:
    """Orbax reads its own path as a glob pattern, and sweeps name folders like `lr=[0.1]`."""
    if set("[*?").isdisjoint(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "link")).symlink_to(folder.parent)
        yield link / folder.name


def _batches(tensors: Sequence[StoredTensor]) -> Iterator[slice]:
    start, size = 0, 0
    for stop, tensor in enumerate(tensors, start=1):
        size += tensor.num_bytes
        if size >= _BATCH_BYTES or stop == len(tensors):
            yield slice(start, stop)
            start, size = stop, 0


def _spec(folder: Path, name: str, metadata: dict[str, Any]) -> dict[str, Any]:
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    uses_ocdbt = metadata.get("use_ocdbt")  # null if the checkpoint does not say
    if (folder / "manifest.ocdbt").exists() if uses_ocdbt is None else uses_ocdbt:
        store = {"driver": "ocdbt", "base": store, "cache_pool": "cache_pool#index"}
    return {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": store,
        "path": name,
        # Or a lost chunk would read as zeros.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }


def _read_rows(folder: Path, store: Any, rows: slice) -> np.ndarray:
    try:
        return (store[rows] if store.rank else store).read().result()
    except ValueError as error:
        raise _unreadable(folder, error) from None


def _is_orbax(path: Path, folder: Path) -> bool:
    """Without OCDBT, each array has a folder of its own."""
    top, *below = path.relative_to(folder).parts
    return is_orbax_entry(top) or (bool(below) and not (folder / "manifest.ocdbt").exists())


def _unreadable(folder: Path, error: Exception) -> CheckpointError:
    problem = f"{type(error).__name__}: {_without_details(error)}"
    return CheckpointError(f"cannot read the orbax checkpoint {folder} ({problem}). Is it whole?")


def _without_details(error: Exception) -> str:
    """TensorStore appends its whole spec, and lines of its source."""
    return re.split(r" \[(?:tensorstore_spec|source locations|os_error_code)", str(error))[0][:600]
