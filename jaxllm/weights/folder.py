"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from jaxllm.errors import CheckpointError
from jaxllm.weights.atomic_folder import surviving_folder

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
MODELOPT_FILE = "hf_quant_config.json"
SIDECAR_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}  # of older releases
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
FORMAT_FILE = "jaxllm.json"  # marks an orbax checkpoint of ours
FORMAT_VERSION = 1

_SMALL_FILES = [
    "config.json",
    MODELOPT_FILE,
    *SIDECAR_FILES.values(),
    GENERATION_FILE,
    INDEX_FILE,
    *TOKENIZER_FILES,
]
_MAX_JSON_BYTES = 256 * 2**20


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class ModelFolder:
    """Weights are downloaded only on request, so that a bad config costs nothing."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        local = str(surviving_folder(Path(os.path.expanduser(self.name))))
        self._on_hub = not os.path.isdir(local)
        if not self._on_hub:
            self.path = Path(local).resolve()
        elif os.path.exists(local):
            raise CheckpointError(
                f"{self.name!r} is a file, and not GGUF; give the model's folder or hub id"
            )
        elif os.path.isabs(local) or self.name.startswith(".") or self.name.count("/") > 1:
            raise CheckpointError(f"there is no folder {self.name!r}")
        else:
            self.path = self._download(_SMALL_FILES, revision, tqdm_class=_NoBar)

    def read_json(self, file_name: str, required: bool = False) -> dict[str, Any]:
        path = self.path / file_name
        if not path.exists():
            if required:
                raise CheckpointError(f"{self.name!r} has no {file_name}{self._gguf_hint()}")
            return {}
        try:
            if path.stat().st_size > _MAX_JSON_BYTES:
                raise ValueError(f"it is larger than {_MAX_JSON_BYTES >> 20} MiB")
            fields = json.loads(path.read_bytes())  # from bytes, it takes a BOM and UTF-16
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {path} as JSON: {error}") from None
        if not isinstance(fields, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return fields

    def read_files(self, file_names: Iterable[str]) -> dict[str, bytes]:
        """Those of them that exist."""
        paths = (self.path / name for name in file_names)
        try:
            return {path.name: path.read_bytes() for path in paths if path.exists()}
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from None

    def is_orbax(self) -> bool:
        if not (self.path / FORMAT_FILE).exists():
            return False
        version = self.read_json(FORMAT_FILE).get("format_version")
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise CheckpointError(
                f"{self.name!r} has format version {version!r}, and this jaxllm reads versions up "
                f"to {FORMAT_VERSION}; a newer one may have saved it"
            )
        return True

    def has_weights(self) -> bool:
        """Without downloading any."""
        return self.is_orbax() or all((self.path / x).is_file() for x in self._weight_file_names())

    def weight_files(self) -> list[Path]:
        names = self._weight_file_names()
        if self._on_hub and not all((self.path / name).exists() for name in names):
            # A snapshot's folder is named after its commit, which pins weights to the config.
            self._download(names, revision=self.path.name)
        for name in names:
            if not (self.path / name).is_file():
                raise CheckpointError(
                    f"{self.name!r} has no {name}. Only safetensors weights and jaxllm's orbax "
                    "checkpoints can be loaded; load_format='dummy' makes random ones"
                )
        return [self.path / name for name in names]

    def _gguf_hint(self) -> str:
        if found := min(self.path.glob("*.gguf"), default=None):
            return f". To load a GGUF file, give its own path, such as {found}"
        is_published_gguf = self._on_hub and "gguf" in self.name.lower()
        return ". To load a GGUF file, download it and give its path" * is_published_gguf

    def _weight_file_names(self) -> list[str]:
        # As in transformers, the single file wins over an index that an earlier save left.
        if (self.path / SINGLE_FILE).exists():
            return [SINGLE_FILE]
        if index := self.read_json(INDEX_FILE):
            weight_map = index.get("weight_map")
            names: list[Any] = list(weight_map.values()) if isinstance(weight_map, dict) else [None]
            if not all(isinstance(name, str) and Path(name).name == name for name in names):
                raise CheckpointError(f"{INDEX_FILE} must map tensors to files in its own folder")
            return sorted(set(names))
        return sorted(path.name for path in self.path.glob("[!.]*.safetensors")) or [SINGLE_FILE]

    def _download(self, patterns: list[str], revision: str | None, **options: Any) -> Path:
        try:
            path = snapshot_download(
                self.name, revision=revision, allow_patterns=patterns, **options
            )
            return Path(path)
        except Exception as error:  # the client also raises its HTTP library's errors
            raise CheckpointError(
                f"{self.name!r} is not a local folder, and could not be fetched from the "
                f"Hugging Face Hub: {error}"
            ) from error
