"""A model's files, in a local folder or on the Hugging Face Hub."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxllm.errors import CheckpointError
from jaxllm.files.storage import weight_files
from jaxllm.files.storage.atomic_folder import surviving_folder
from jaxllm.files.storage.hub import HubRepo
from jaxllm.files.storage.local_files import is_present, read_small_file, unreadable
from jaxllm.files.storage.weight_files import INDEX_FILE, SINGLE_FILE
from jaxllm.models.towers.tower import PROCESSOR_FILES

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
MODELOPT_FILE = "hf_quant_config.json"
SIDECAR_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}  # of older releases
TOKENIZER_FILE, TEKKEN_FILE, MODEL_FILE = "tokenizer.json", "tekken.json", "tokenizer.model"
VOCABULARY_FILES = (TOKENIZER_FILE, TEKKEN_FILE, MODEL_FILE)  # the first that is there counts
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_SIDE_FILES = (
    TOKENIZER_CONFIG_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    "chat_template.json",
)
# Those of sentence-transformers.
MODULES_FILE, ENCODER_FILE = "modules.json", "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
FORMAT_FILE = "jaxllm.json"  # marks an orbax checkpoint of ours
FORMAT_VERSION = 1

_SMALL_FILES = (
    CONFIG_FILE,
    MODELOPT_FILE,
    *SIDECAR_FILES.values(),
    GENERATION_FILE,
    INDEX_FILE,
    ADAPTER_CONFIG_FILE,
    *TOKENIZER_SIDE_FILES,
    *PROCESSOR_FILES,
    *(MODULES_FILE, ENCODER_FILE, PROMPTS_FILE, "*Pooling/config.json", "*Normalize/config.json"),
)


class ModelFolder:
    """Weights are downloaded only on request, so that a bad config costs nothing."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self._hub: HubRepo | None = None
        local = surviving_folder(Path(os.path.expanduser(self.name)))
        if os.path.isdir(local):
            self.path = _snapshot_within(local.resolve(), revision)
        elif "://" in self.name:
            raise CheckpointError(f"{self.name!r} is a URL; give a local path or a hub id")
        elif is_present(local):
            raise CheckpointError(
                f"{self.name!r} is a file, and not GGUF; give the model's folder or hub id"
            )
        elif local.is_absolute() or self.name.startswith(".") or self.name.count("/") > 1:
            raise CheckpointError(f"there is no folder {self.name!r}")
        else:
            self._hub = HubRepo(self.name, revision)
            self.path = _open_snapshot(self._hub)

    def subfolder(self, name: str, config: str = CONFIG_FILE) -> "ModelFolder | None":
        """None unless it holds that config. Of a hub id, nothing outside it is fetched."""
        inner = copy.copy(self)
        inner.name, inner.path = f"{self.name.rstrip('/')}/{name}", self.path / name
        if self._hub:
            inner._hub = self._hub.within(name, self.path)
            if config in inner._hub.file_names:
                inner.path = _open_snapshot(inner._hub)
        return inner if os.path.isfile(inner.path / config) else None

    def has(self, file_name: str) -> bool:
        return is_present(self.path / file_name)

    def describe(self, file_name: str) -> str:
        """How a message names the file."""
        return str(self.path / file_name)

    def read_bytes(self, file_name: str) -> bytes:
        return read_small_file(self.path / file_name)

    def read_json(self, file_name: str, required: bool = False) -> dict[str, Any]:
        if not self.has(file_name):
            if required:
                raise self.lacks(file_name, self._describe_contents())
            return {}
        data, path = self.read_bytes(file_name), self.path / file_name
        try:
            fields = json.loads(data)  # from bytes, it takes a BOM and UTF-16
        except (ValueError, RecursionError) as error:
            problem = error if data.strip() else "it is empty"
            raise CheckpointError(f"cannot read {path} as JSON: {problem}") from None
        if not isinstance(fields, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return fields

    def read_files(self, file_names: Iterable[str]) -> dict[str, bytes]:
        """Reads those of the files that exist."""
        return {name: self.read_bytes(name) for name in file_names if self.has(name)}

    def vocabulary_file(self) -> str | None:
        return next(filter(self.has, VOCABULARY_FILES), None)

    def is_orbax(self) -> bool:
        if not self.has(FORMAT_FILE):
            return False
        version = self.read_json(FORMAT_FILE).get("format_version")
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{self.path / FORMAT_FILE} has no valid format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{self.name!r} has format version {version!r}, and this jaxllm reads versions up "
                f"to {FORMAT_VERSION}; a newer one may have saved it"
            )
        return True

    def is_adapter(self) -> bool:
        """A merged model's folder often has its adapter's files too, and is still a model."""
        if not self.has(ADAPTER_CONFIG_FILE) or self.has(FORMAT_FILE) or self.has(INDEX_FILE):
            return False
        return self.file_names().isdisjoint(self._weight_file_names())

    def has_weights(self) -> bool:
        """Whether all weight files are here already. Downloads nothing."""
        return self.is_orbax() or all(map(self.has, self._weight_file_names()))

    def indexed_tensors(self) -> Iterable[str] | None:
        """The names of the tensors, if an index tells them without the weights."""
        if SINGLE_FILE in self.file_names() or not self.has(INDEX_FILE):
            return None
        index = self.read_json(INDEX_FILE)
        weight_files.indexed_files(index)  # checks it
        return index["weight_map"]

    def weight_files(self) -> list[Path]:
        names = self._weight_file_names()
        self.fetch(names)
        if missing := [name for name in names if not self.has(name)]:
            more = f", nor {len(missing) - 1} more" * (len(missing) > 1)
            if len(missing) < len(names):
                lister = f"{INDEX_FILE} lists" if self.has(INDEX_FILE) else "There should be"
                hint = f"{lister} {len(names)} shards; is a download or save unfinished?"
            else:
                hint = self._describe_contents() or "load_format='dummy' makes random weights"
            raise self.lacks(missing[0] + more, hint)
        return [self.path / name for name in names]

    def fetch(self, names: list[str]) -> None:
        """If it fails, `lacks` says why."""
        if self._hub and not all(map(self.has, names)):
            self._hub.download(self.path, names)

    def lacks(self, what: str, hint: str | None) -> CheckpointError:
        if self._hub and self._hub.obstacle:
            return CheckpointError(
                f"the cache of {self.name!r} has no {what}, and it could not be fetched: "
                f"{self._hub.obstacle}"
            )
        return CheckpointError(f"{self.name!r} has no {what}" + (f". {hint}" if hint else ""))

    def _weight_file_names(self) -> list[str]:
        file_names = self.file_names()
        # As in transformers, the single file wins over an index that an earlier save left.
        if SINGLE_FILE in file_names:
            return [SINGLE_FILE]
        if self.has(INDEX_FILE):
            return weight_files.indexed_files(self.read_json(INDEX_FILE))
        return weight_files.unindexed_files([name for name in file_names if "/" not in name])

    def file_names(self) -> set[str]:
        """Includes the files that are only on the hub so far."""
        try:
            return {*os.listdir(self.path), *(self._hub.file_names if self._hub else ())}
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _describe_contents(self) -> str | None:
        """A hint, for a folder that is not what its user took it for."""
        file_names = self.file_names()
        if gguf := min((name for name in file_names if name.endswith(".gguf")), default=None):
            if self._hub:
                return (
                    f"To load a GGUF file, name it or its type, as in {self.name}:{gguf}, or run "
                    f"`hf download {self.name} {gguf}` and give its path"
                )
            return f"To load a GGUF file, give its own path, such as {self.path / gguf}"
        if other := weight_files.describe_other_weights(file_names):
            return f"Its {other}"
        inner = (x for x in sorted(file_names) if os.path.isfile(self.path / x / CONFIG_FILE))
        return next((f"Did you mean {self.path / name}?" for name in inner), None)


def _open_snapshot(hub: HubRepo) -> Path:
    listed = (name for name in VOCABULARY_FILES if name in hub.file_names)
    return hub.open_snapshot([*_SMALL_FILES, next(listed, TOKENIZER_FILE)])


def _snapshot_within(folder: Path, revision: str | None) -> Path:
    """The hub's cache keeps a model's files in `models--OWNER--NAME/snapshots/COMMIT`."""
    if not (folder.name.startswith("models--") and os.path.isdir(folder / "snapshots")):
        return folder
    commit = revision or "main"
    if is_present(reference := folder / "refs" / commit):
        commit = read_small_file(reference).decode(errors="replace").strip()
    if not os.path.isdir(snapshot := folder / "snapshots" / commit):
        raise CheckpointError(f"{folder} has no revision {commit!r}; give one of its snapshots")
    return snapshot
