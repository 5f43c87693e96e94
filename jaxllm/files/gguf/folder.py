"""A GGUF file that answers for the files of a model's folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError
from jaxllm.files.folder import (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    ModelFolder,
)
from jaxllm.files.gguf.config import generation_config, model_config
from jaxllm.files.gguf.header import MAGIC, read_header
from jaxllm.files.gguf.tensors import list_tensors
from jaxllm.files.gguf.tokenizer import tokenizer_config, tokenizer_definition
from jaxllm.files.tensors import StoredTensor

_TOKENIZER_FILES = (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE)
_BUILDERS = {
    CONFIG_FILE: model_config,
    GENERATION_FILE: generation_config,
    TOKENIZER_FILE: tokenizer_definition,
    TOKENIZER_CONFIG_FILE: tokenizer_config,
}


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Goes by the content too, since download caches name files after their hashes."""
    path = os.path.expanduser(name)
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC or path.lower().endswith(".gguf")
    return path.lower().endswith(".gguf") and not os.path.isdir(path)


class GGUFFolder(ModelFolder):
    """Each file is built on request, so `tokenizer=` can stand in for an unsupported tokenizer."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        if not os.path.exists(path):
            raise CheckpointError(
                f"there is no file {self.name!r}. A GGUF file must be local, or be named on the "
                "hub like OWNER/NAME:Q4_K_M"
            )
        # The file itself may be a link, and the other parts of a split model lie beside the link.
        self.path = path.parent.resolve() / path.name
        self._header = read_header(self.path)
        self._built: dict[str, dict[str, Any]] = {}

    def subfolder(self, name: str, config: str = CONFIG_FILE) -> None:
        return None

    def has(self, file_name: str) -> bool:
        return file_name in _BUILDERS

    def describe(self, file_name: str) -> str:
        return f"{self.path}, read as {file_name}"

    def read_json(self, file_name: str, required: bool = False) -> dict[str, Any]:
        try:
            return self._build(file_name) if self.has(file_name) else {}
        except CheckpointError as error:
            if file_name not in _TOKENIZER_FILES:
                raise
            raise CheckpointError(
                f"{error}. Name the original model's folder or hub id with tokenizer="
            ) from None

    def read_files(self, file_names: Iterable[str]) -> dict[str, bytes]:
        files = {}
        for name in filter(self.has, file_names):
            try:
                files[name] = json.dumps(self._build(name), ensure_ascii=False).encode()
            except CheckpointError as error:
                if name not in _TOKENIZER_FILES:
                    raise
                logger.warning("%s, so a checkpoint saved from it has no tokenizer", error)
        return files

    def has_weights(self) -> bool:
        return True

    def weight_files(self) -> list[Path]:
        return list(self._header.paths)

    def list_tensors(self) -> list[StoredTensor]:
        config = self._build(CONFIG_FILE)
        is_paired = config["model_type"] in ("llama", "ministral3")
        return list(list_tensors(self._header, config["head_dim"] if is_paired else None))

    def _build(self, file_name: str) -> dict[str, Any]:
        if file_name not in self._built:
            self._built[file_name] = _BUILDERS[file_name](self._header)
        return self._built[file_name]
