"""An adapter's folder as a model: its base, with the adapter merged in and its own tokenizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxllm.errors import CheckpointError
from jaxllm.files.adapters import origins
from jaxllm.files.adapters.merging import (
    HEAD_WEIGHT,
    Changes,
    Rounding,
    quantized_error,
    read_changes,
)
from jaxllm.files.adapters.names import PEFT_PREFIX, plain_name, unwrapped
from jaxllm.files.contents.tokenizer_files import read_chat_templates
from jaxllm.files.folder import (
    CONFIG_FILE,
    FORMAT_FILE,
    MODELOPT_FILE,
    SIDECAR_FILES,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_SIDE_FILES,
    TOOL_TEMPLATE_FILE,
    VOCABULARY_FILES,
    ModelFolder,
)
from jaxllm.files.naming import Naming
from jaxllm.files.storage.stamps import Stamps
from jaxllm.files.tensors import StoredTensor, some_of

_ALWAYS_THE_BASES = (CONFIG_FILE, FORMAT_FILE, MODELOPT_FILE, *SIDECAR_FILES.values())
_TEMPLATES = {TEMPLATE_FILE: "default", TOOL_TEMPLATE_FILE: "tool_use", "chat_template.json": ""}


class AdaptedFolder(ModelFolder):
    """Its small files are the adapter's where that has them. The weights are in `base`."""

    def __init__(self, adapter: ModelFolder, base: ModelFolder) -> None:
        self.name, self.path, self._adapter, self.base = adapter.name, adapter.path, adapter, base

    def subfolder(self, name: str, config: str = CONFIG_FILE) -> ModelFolder | None:
        return self.base.subfolder(name, config)

    def has(self, file_name: str) -> bool:
        if file_name in _TEMPLATES:
            return _TEMPLATES[file_name] in self._templates
        return self._owner(file_name).has(file_name)

    def describe(self, file_name: str) -> str:
        return self._owner(file_name).describe(file_name)

    def read_bytes(self, file_name: str) -> bytes:
        if file_name in _TEMPLATES:
            return self._templates[_TEMPLATES[file_name]].encode()
        return self._owner(file_name).read_bytes(file_name)

    def read_json(self, file_name: str, required: bool = False) -> dict[str, Any]:
        return (
            {} if file_name in _TEMPLATES else self._owner(file_name).read_json(file_name, required)
        )

    def read_files(self, file_names: Iterable[str]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for name in filter(self.has, file_names):
            is_template = name in _TEMPLATES
            files |= (
                {name: self.read_bytes(name)}
                if is_template
                else self._owner(name).read_files([name])
            )
        return files

    def lacks(self, what: str, hint: str | None) -> CheckpointError:
        return self.base.lacks(what, hint)

    def saved_vocabulary_size(self, naming: Naming) -> int | None:
        """PEFT saves the embedding whole when tokens were added to it."""
        for name, tensor in self._origin.tensors:
            plain = plain_name(unwrapped(name.removeprefix(PEFT_PREFIX)), naming)
            if plain == f"{naming.embedding}.weight" and tensor.shape:
                return tensor.shape[0]
        return None

    def read_changes(self, naming: Naming) -> Changes:
        with origins.blaming(self._adapter):
            return read_changes(self._origin, naming)

    @property
    def stamps(self) -> Stamps:
        """Of the adapter's own files."""
        return self._origin.stamps or {}

    def merge(
        self,
        changes: Changes,
        stored: list[StoredTensor],
        naming: Naming,
        rounding: Rounding,
        is_quantized: bool,
    ) -> list[StoredTensor]:
        """The base's tensors, with the adapter in them."""
        named = [(naming.plain_name(tensor.name) or "", tensor) for tensor in stored]
        base = {name: tensor for name, tensor in named if name}
        others = [tensor for name, tensor in named if base.get(name) is not tensor]
        embedding = f"{naming.embedding}.weight"
        # A tied base may have saved its table under either name, or under both.
        if naming.tied and (table := base.pop(HEAD_WEIGHT, None) or base.get(embedding)):
            base[embedding] = replace(table, name=embedding)
            base |= {HEAD_WEIGHT: replace(table, name=HEAD_WEIGHT)} if changes.unties else {}
        if lacking := changes.lacking(base, naming):
            if is_quantized:
                raise CheckpointError(f"the adapter {self.name!r}: {quantized_error(lacking)}")
            raise self.base.lacks(f"weights of the config's shape for {some_of(lacking)}", None)
        return [*(base | changes.apply(base, naming, rounding)).values(), *others]

    @cached_property
    def _origin(self) -> origins.Origin:
        return origins.from_folder(self._adapter)

    @cached_property
    def _templates(self) -> Mapping[str, str]:
        """Either folder may keep them in any of three files."""
        return read_chat_templates(self._adapter) or read_chat_templates(self.base)

    def _owner(self, file_name: str) -> ModelFolder:
        """Files that only make sense together come from one folder."""
        if file_name in VOCABULARY_FILES:
            is_own = bool(self._adapter.vocabulary_file())
        elif file_name in TOKENIZER_SIDE_FILES:
            is_own = self._adapter.has(TOKENIZER_CONFIG_FILE)
        else:
            is_own = file_name not in _ALWAYS_THE_BASES and self._adapter.has(file_name)
        return self._adapter if is_own else self.base
