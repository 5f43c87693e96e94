"""From a name to its folder, and from a folder of any kind to its config and its tensors."""

import os
from typing import Any

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError
from jaxllm.files.adapters.origins import read_adapter_config
from jaxllm.files.contents import tower_tensors
from jaxllm.files.folder import CONFIG_FILE, MODELOPT_FILE, SIDECAR_FILES, ModelFolder
from jaxllm.files.gguf.folder import GGUFFolder, is_gguf
from jaxllm.files.gguf.on_hub import HubGGUFFolder, is_tagged_id
from jaxllm.files.naming import Naming
from jaxllm.files.quantization.scheme import (
    Scheme,
    read_scheme,
    zero_offset,
)
from jaxllm.files.source import TensorSource
from jaxllm.files.storage import orbax_files, safetensors_files
from jaxllm.files.storage.local_files import check_name
from jaxllm.files.storage.stamps import Stamps, stamp_files
from jaxllm.files.tensors import StoredTensor, with_prefix
from jaxllm.models.hf_config.config import HFConfig

Stored = tuple[list[StoredTensor], Stamps]

BASE_FIELD = "base_model_name_or_path"  # of an adapter's config


def find_folder(name: str | os.PathLike[str], revision: str | None = None) -> ModelFolder:
    check_name("a model's name", name)
    check_name("revision", revision)
    if is_tagged_id(name):
        return HubGGUFFolder(name, revision)
    return GGUFFolder(name) if is_gguf(name) else ModelFolder(name, revision)


def find_base(adapter: ModelFolder, override: Any) -> ModelFolder:
    config = read_adapter_config(adapter)
    advice = f"Name its base with hf_overrides={{{BASE_FIELD!r}: ...}}"
    if not isinstance(override, str | os.PathLike | None):
        check.refuse(BASE_FIELD, "a hub id, a folder or a GGUF file", override)
    if not (name := override or config.base):
        raise CheckpointError(f"the adapter {adapter.name!r} has no {BASE_FIELD}. {advice}")
    try:
        base = find_folder(name, None if override else config.revision)
        scheme_of(base, read_config(base, required=True))  # Unsloth's are often in bitsandbytes
    except CheckpointError as error:
        raise CheckpointError(
            f"the base of the adapter {adapter.name!r}: {error}. {advice}"
        ) from None
    return base


def stored_tensors(folder: ModelFolder) -> Stored:
    """A folder's tensors, and the stamps of the files that hold them."""
    stamps = stamp_files(
        orbax_files.files_of(folder.path) if folder.is_orbax() else folder.weight_files()
    )
    if isinstance(folder, GGUFFolder):
        return folder.list_tensors(), stamps
    if folder.is_orbax():
        return list(orbax_files.list_tensors(folder.path)), stamps
    return [tensor for file in stamps for tensor in safetensors_files.list_tensors(file)], stamps


def open_folder(folder: ModelFolder, naming: Naming) -> TensorSource:
    """Opens a folder's tensors as an update to the model that `naming` describes."""
    if naming.fields:
        scheme = scheme_of(folder, read_config(folder, required=False))
        if scheme and scheme.method == "gptq" and zero_offset(scheme) != naming.zero_offset:
            raise CheckpointError(f"{folder.name!r} has another checkpoint_format than the model")
    tensors, stamps = stored_tensors(folder)
    source = TensorSource(tower_tensors.with_gains(naming, tensors), naming, stamps)
    return source.joined(draft) if (draft := _open_subfolder(folder, naming)) else source


def _open_subfolder(folder: ModelFolder, naming: Naming) -> TensorSource | None:
    """The draft that was saved with a model. It cannot change the text, so it stops no update."""
    if not ((draft := naming.draft) and draft.subfolder):
        return None
    try:
        if not (inner := folder.subfolder(draft.subfolder)):
            return None
        tensors, stamps = stored_tensors(inner)
        source = TensorSource(with_prefix(draft.prefix, tensors), naming, stamps)
        source.require_all(of_draft=True)
    except CheckpointError as error:
        logger.warning("the draft in %r is passed over: %s", folder.name, error)
        return None
    return source


def scheme_of(folder: ModelFolder, config: HFConfig) -> Scheme | None:
    return read_scheme(config, HFConfig(folder.read_json(MODELOPT_FILE)))


def read_config(folder: ModelFolder, required: bool) -> HFConfig:
    config = HFConfig(folder.read_json(CONFIG_FILE, required))
    for method, file_name in SIDECAR_FILES.items():
        if not config.get("quantization_config") and (own := folder.read_json(file_name)):
            config = config.with_fields(quantization_config={"quant_method": method} | own)
    return config
