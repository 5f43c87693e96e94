"""A GGUF file on the Hugging Face Hub, named as llama.cpp and vLLM do: `OWNER/NAME:Q4_K_M`."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from jaxllm.errors import CheckpointError
from jaxllm.files.gguf.folder import GGUFFolder
from jaxllm.files.gguf.header import PART_SUFFIX, part_names, read_header
from jaxllm.files.storage.hub import HubRepo
from jaxllm.files.storage.local_files import is_present

_TAGGED_ID = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w./-]+)")
_COMPANIONS = re.compile(r"mmproj|imatrix\.gguf$|(^|/)mtp-", re.IGNORECASE)  # they hold no model
_MAX_LISTED = 30


def is_tagged_id(name: str | os.PathLike[str]) -> bool:
    return bool(_TAGGED_ID.fullmatch(os.fspath(name))) and not os.path.lexists(name)


class HubGGUFFolder(GGUFFolder):
    """Only the header is read at first, so that a file that is refused is not downloaded."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self._built = os.fspath(name), {}
        repo_id, tag = self.name.split(":")
        self._repo = self._hub = HubRepo(repo_id, revision)
        self._snapshot = self._repo.open_snapshot([])
        cached = (str(x.relative_to(self._snapshot)) for x in self._snapshot.rglob("*.gguf"))
        self._names = part_names(self._choose(tag, self._repo.file_names or [*cached]))
        self.path = self._snapshot / self._names[0]
        if not (self.has_weights() or self._repo.obstacle):
            try:
                self._header = read_header(self.path, self._repo.remote_opener(self._snapshot))
                return
            except Exception as error:  # for the client's, a download will say what is wrong
                if isinstance(error, CheckpointError) and not error.__cause__:
                    raise
        self._header = read_header(self.weight_files()[0])

    def has_weights(self) -> bool:
        return all(is_present(self._snapshot / name) for name in self._names)

    def weight_files(self) -> list[Path]:
        if not self.has_weights():
            self._repo.download(self._snapshot, self._names)
        if missing := [name for name in self._names if not is_present(self._snapshot / name)]:
            raise self.lacks(missing[0], None)
        return [self._snapshot / name for name in self._names]

    def _choose(self, tag: str, file_names: Collection[str]) -> str:
        """The file that `tag` names, by its quantization type or by its own name."""
        if tag.endswith(".gguf") and tag in file_names:
            return tag
        models = [
            x for x in sorted(file_names) if x.endswith(".gguf") and not _COMPANIONS.search(x)
        ]
        firsts = list(dict.fromkeys(part_names(name)[0] for name in models))
        word = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]", re.IGNORECASE)
        if not (found := list(filter(word.search, firsts))):
            hint = f"Its GGUF files are {_listed(firsts)}" if firsts else "It has no GGUF files"
            raise self.lacks(f"GGUF file for {tag}", hint)
        # Some publish a model both whole and split, or beside a mix of their own like UD-Q4_K_M.
        found = [x for x in found if not PART_SUFFIX.search(x) or _whole(x) not in found]
        found = [x for x in found if "UD-" not in x or x.replace("UD-", "") not in found]
        if found[1:]:
            raise CheckpointError(
                f"{self.name!r} could be any of {_listed(found)}; give one after the colon"
            )
        return found[0]


def _whole(part_name: str) -> str:
    return PART_SUFFIX.sub(".gguf", part_name)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + " and more" * (len(names) > _MAX_LISTED)
