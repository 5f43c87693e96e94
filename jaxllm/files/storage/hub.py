"""Fetches a model's files from the Hugging Face Hub, or finds them in its cache."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import HfApi, HfFileSystem, constants, errors, snapshot_download
from huggingface_hub.utils import tqdm

from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@dataclass
class _Settings:
    cache_dir: str | None = None
    token: str | None = None
    shows_progress: bool = True


_settings = _Settings()


@contextmanager
def hub_settings(cache_dir: str | None, token: str | None, shows_progress: bool) -> Iterator[None]:
    """They hold for the whole process, like the environment variables that they override."""
    global _settings
    before, _settings = (
        _settings,
        _Settings(cache_dir and os.path.expanduser(cache_dir), token, shows_progress),
    )
    try:
        yield
    finally:
        _settings = before


def current_hub_settings() -> tuple[str | None, str | None, bool]:
    """The arguments that give another process the same."""
    return _settings.cache_dir, _settings.token, _settings.shows_progress


class HubRepo:
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._id, self._revision = repo_id, revision
        self._subfolder = ""  # with its slash
        self.file_names: list[str] = []
        self.obstacle: str | None = None  # why only the cache can be used
        try:
            # `snapshot_download` asks this too, but would wait for ever where packets are dropped.
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = HfApi(token=_settings.token).model_info(
                repo_id, revision=revision, timeout=timeout
            )
            self.file_names = [file.rfilename for file in info.siblings or ()]
        except Exception as error:  # the client also raises its HTTP library's errors
            self.obstacle = self._explain(error)

    def within(self, subfolder: str, snapshot: Path) -> "HubRepo":
        """A folder of the same commit, as if it were all of the repository."""
        inner = copy.copy(self)
        inner._revision, inner._subfolder = snapshot.name, f"{subfolder}/"
        held = (name for name in self.file_names if name.startswith(inner._subfolder))
        inner.file_names = [name.removeprefix(inner._subfolder) for name in held]
        return inner

    def open_snapshot(self, patterns: Sequence[str]) -> Path:
        """The folder in the cache, with the files that match, as far as they can be had."""
        if not self.obstacle:
            try:
                return self._snapshot(patterns, self._revision, tqdm_class=_NoBar)
            except Exception as error:
                self.obstacle = self._explain(error)
                if not isinstance(error, errors.GatedRepoError):
                    raise self._unavailable() from error
        try:
            path = self._snapshot(patterns, self._revision, local_files_only=True)
        except (OSError, ValueError) as error:
            # Newer clients know what the cache lacks. Other programs fetch fewer files than we do.
            if not (partial := getattr(error, "snapshot_path", None)):
                raise self._unavailable() from None
            logger.warning("%s", str(error).partition(" Outgoing traffic")[0])
            path = Path(partial)
        if not constants.HF_HUB_OFFLINE:
            logger.warning("using the cached copy of %r: %s", self._id, self.obstacle)
        return path

    def download(self, snapshot: Path, file_names: Sequence[str]) -> None:
        """A failure becomes the `obstacle`."""
        if self.obstacle:
            return
        try:
            # A snapshot's folder is named after its commit, which pins weights to the config.
            commit = self._revision if self._subfolder else snapshot.name
            self._snapshot([name.replace("[", "[[]") for name in file_names], commit)
        except Exception as error:
            self.obstacle = self._explain(error)

    def remote_opener(self, snapshot: Path) -> Callable[[Path], BinaryIO]:
        """Opens a file of the snapshot where it lies on the hub, and fetches only what is read."""
        files = HfFileSystem(token=_settings.token, skip_instance_cache=True)
        return lambda path: files.open(f"{self._id}@{snapshot.name}/{path.relative_to(snapshot)}")

    def _snapshot(self, patterns: Sequence[str], revision: str | None, **options: Any) -> Path:
        options |= {"cache_dir": _settings.cache_dir, "token": _settings.token}
        if not _settings.shows_progress:
            options["tqdm_class"] = _NoBar
        wanted = [self._subfolder.replace("[", "[[]") + pattern for pattern in patterns]
        root = snapshot_download(self._id, revision=revision, allow_patterns=wanted, **options)
        return Path(root, self._subfolder)

    def _unavailable(self) -> CheckpointError:
        return CheckpointError(
            f"{self._id!r} is not a local folder, and could not be fetched: {self.obstacle}"
        )

    def _explain(self, error: Exception) -> str:
        """The client's messages take several lines, and begin with a status code."""
        match error:
            case errors.HFValidationError():
                return "it is not a valid id for the Hugging Face Hub, like Qwen/Qwen3-8B"
            case errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE is set"
            case errors.GatedRepoError():
                return (
                    f"the model is gated. Ask for access at {constants.ENDPOINT}/{self._id}, then "
                    "run `hf auth login` or set HF_TOKEN"
                )
            case errors.RepositoryNotFoundError():
                return (
                    "the Hugging Face Hub has no such model. Check the spelling; if it is private, "
                    "run `hf auth login` or set HF_TOKEN"
                )
            case errors.RevisionNotFoundError():
                return f"the model has no revision {self._revision!r}"
            case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
                return self._explain(cause)
        detail = " ".join(str(error).split())
        if isinstance(error, OSError):  # a status from the hub, or a full disk
            return detail
        hint = ". HF_HUB_ETAG_TIMEOUT sets the seconds to wait" * ("Timeout" in repr(error))
        return f"{constants.ENDPOINT} could not be reached ({type(error).__name__}: {detail}){hint}"
