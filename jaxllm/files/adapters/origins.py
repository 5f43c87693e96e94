"""An adapter's tensors and config as they are found, and how to find them in PEFT's folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jaxllm._checks as check
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.adapters.config import AdapterConfig
from jaxllm.files.adapters.factors import Scaling
from jaxllm.files.folder import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ModelFolder
from jaxllm.files.storage import safetensors_files
from jaxllm.files.storage.local_files import check_name
from jaxllm.files.storage.stamps import Stamps, stamp_files

ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)  # all that is read of a folder

_PICKLE = "adapter_model.bin"
_LIVE_FACTOR = re.compile(r"\.lora_(embedding_)?A\.(?!weight$)")  # it has the adapter's name


class Origin(NamedTuple):
    tensors: list[tuple[str, Any]]
    config: AdapterConfig
    scaling: Scaling
    stamps: Stamps | None = None  # of its files, if it has any
    holds_base: bool = False  # what is no factor is the model's own weight, and presumably frozen


def find_adapter_folder(name: str | os.PathLike[str]) -> ModelFolder:
    """A string may be a hub id, and may go on to a subfolder, as in `OWNER/NAME/checkpoint-10`."""
    check_name("an adapter's path", name)
    if not isinstance(name, str):
        name = Path(name).expanduser().absolute()
    elif not name:
        check.refuse("an adapter's path", "a folder or a hub id", name)
    if os.path.isfile(os.path.expanduser(name)):
        raise CheckpointError(f"{os.fspath(name)!r} is a file; give the adapter's folder")
    match = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)/([^/].*?)/?", name)
    if not match or os.path.exists(match[1]) or ".." in match[3].split("/"):
        return ModelFolder(name)
    repository = ModelFolder(f"{match[1]}/{match[2]}")
    if not (folder := repository.subfolder(match[3], ADAPTER_CONFIG_FILE)):
        raise repository.lacks(f"{match[3]}/{ADAPTER_CONFIG_FILE}", None)
    return folder


@contextmanager
def blaming(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except InvalidArgumentError as error:
        raise CheckpointError(f"the adapter {folder.name!r}: {error}") from None


def read_adapter_config(folder: ModelFolder) -> AdapterConfig:
    if not folder.has(ADAPTER_CONFIG_FILE):
        local = (f"{x.parent.name}/{x.name}" for x in folder.path.glob(f"*/{ADAPTER_CONFIG_FILE}"))
        inner = [x for x in (*local, *folder.file_names()) if x.endswith(f"/{ADAPTER_CONFIG_FILE}")]
        hint = f"Did you mean {Path(folder.name, min(inner)).parent}?" if inner else None
        raise folder.lacks(ADAPTER_CONFIG_FILE, hint)
    with blaming(folder):
        return AdapterConfig(folder.read_json(ADAPTER_CONFIG_FILE))


def from_folder(folder: ModelFolder) -> Origin:
    stamps = dict(stamp_files([folder.path / ADAPTER_CONFIG_FILE]))
    config = read_adapter_config(folder)  # first, so that a bad one costs no download
    folder.fetch([ADAPTER_WEIGHTS_FILE])
    if not folder.has(ADAPTER_WEIGHTS_FILE):
        hint = (
            f"Its {_PICKLE} is a pickle, and those are not read. Load it with PEFT, whose "
            "save_pretrained() writes safetensors"
        )
        raise folder.lacks(ADAPTER_WEIGHTS_FILE, hint * (_PICKLE in folder.file_names()))
    stamps |= stamp_files([path := folder.path / ADAPTER_WEIGHTS_FILE])
    tensors = [(x.name, x) for x in safetensors_files.list_tensors(path)]
    return with_config(tensors, config)._replace(stamps=stamps)


def with_config(tensors: list[tuple[str, Any]], config: AdapterConfig) -> Origin:
    first = next((name for name, _ in tensors if ".lora_" in name and "A" in name), "")
    if _LIVE_FACTOR.search(first):
        # A PEFT model's whole state, whose other tensors are frozen or even quantized.
        trained = (".lora_", ".modules_to_save.")
        tensors = [
            (name, x)
            for name, x in tensors
            if any(part in name for part in trained)
            or (config.trains_biases and name.endswith(".bias"))
        ]
    return Origin(tensors, config, config.scale)
