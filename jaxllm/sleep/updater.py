"""Replaces and saves an engine's weights, awake or asleep. No step may be in flight."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxllm._reporting import logger
from jaxllm.engine.build import Parts
from jaxllm.engine.handle import WEIGHTS
from jaxllm.errors import CheckpointError
from jaxllm.files.export.saving import SmallFiles, check_target, save_orbax
from jaxllm.files.folder import ModelFolder
from jaxllm.files.naming import KV_SCALES
from jaxllm.files.opening import open_folder
from jaxllm.files.source import TensorSource
from jaxllm.runtime.memory.host_memory import release_host_memory
from jaxllm.sleep.sleeper import Sleeper
from jaxllm.weights.merge_base import MergeBase
from jaxllm.weights.update_paths import open_path


class Written(NamedTuple):
    """What an update wrote, or had begun to write when it failed."""

    names: tuple[str, ...] = ()
    fingerprint: str | None = None  # of its files, if it came from files


class WeightUpdater:
    def __init__(self, parts: Parts, sleeper: Sleeper) -> None:
        self._engine, self._weights, self._team = parts.engine, parts.weights, parts.team
        self._sleeper, self._naming = sleeper, parts.weights.loader.naming
        current = parts.weights.logical_tensors if parts.team.size == 1 else None
        first = parts.weights.first_source
        self._base = MergeBase(first, self._naming, current, parts.backend.invariant)
        self._highest_version, self.latest = 0, Written()
        self._has_fp8_pages = bool(parts.info.capacity.page_dtype)

    def update_weights(self, weights: TensorSource | Path, version: str | None) -> str:
        engine, memory = self._engine, self._sleeper.memory
        self.latest = Written()
        is_asleep = WEIGHTS in self._sleeper.asleep
        uses_host = is_asleep and not memory.is_integrated
        with self._team.together("opening an update"):
            update = open_path(weights, self._naming) if isinstance(weights, Path) else weights
            source = self._base.merge(update) if update.factors else update
        self._weights.require_same_files(source)
        try:
            if source.tensors:  # or it held only those of a tower that is off, say
                with self._team.together("checking an update"):
                    self._weights.check_update(source, uses_host)
                fingerprint = source.fingerprint() if source.is_rereadable else None
                self.latest = Written(tuple(source.tensors), fingerprint)
                if engine.keeps_state and not self._rescales_pages(source):
                    engine.keep_state()
                else:
                    self._sleeper.restart_requests()
                engine.reset_prefix_cache()
                self._base.note(update, source)
                self._weights.update(source, uses_host)
        finally:
            if is_asleep:
                memory.release()
            else:
                self._weights.report_draft()
            if source.is_rereadable:
                release_host_memory()
        engine.weight_version = version or str(self._highest_version + 1)
        if engine.weight_version.isdecimal():
            self._highest_version = max(self._highest_version, int(engine.weight_version))
        return engine.weight_version

    def _rescales_pages(self, source: TensorSource) -> bool:
        """FP8 keys and values mean something only with the scales that they were written with."""
        return self._has_fp8_pages and any(x.endswith(KV_SCALES) for x in source.tensors)

    def save_checkpoint(self, target: Path, files: SmallFiles) -> None:
        try:
            target, tensors = check_target(target), self._weights.logical_tensors()
            saved = {self._naming.modality_of(tensor.name) for tensor in tensors}
            for modality in self._naming.towers.keys() - saved:
                logger.warning(
                    "the checkpoint will lack the %s tower, as the engine does", modality
                )
            save_orbax(target, tensors, files, self._naming.draft)
        finally:
            self.release_after_reading()
        self._weights.add_saved(self.open_saved(target))

    def open_saved(self, folder: Path) -> TensorSource:
        return open_folder(ModelFolder(folder), self._naming)

    def adopt_saved(self, folder: Path, fingerprint: str | None) -> None:
        """Level 2 can reload from what another process saved only if this one sees those files."""
        with suppress(CheckpointError, OSError):
            saved = self.open_saved(folder) if folder.is_dir() else None
            if saved and saved.fingerprint() == fingerprint:
                self._weights.add_saved(saved)

    def release_after_reading(self) -> None:
        if self._sleeper.asleep:
            self._sleeper.memory.release()
        release_host_memory()
