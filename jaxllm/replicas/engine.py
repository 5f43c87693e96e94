"""A replica's own engine, with the commands that give all replicas the same weights."""

import hashlib
import os
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm._local_engine import LocalEngine
from jaxllm._version import __version__
from jaxllm.engine.handle import EngineInfo
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.errors import EngineError
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import ALL_ROWS, StoredTensor
from jaxllm.outputs import SleepReport
from jaxllm.runtime.garbage import FewerCollections
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.threads import in_thread
from jaxllm.sleep.updater import Written
from jaxllm.text.grammar import GrammarCompiler


class Launch(NamedTuple):
    """The arguments of `start_engine`, for one replica."""

    model: str | os.PathLike[str]
    options: EngineOptions
    warms_up: bool | None
    in_background: bool


class Identity(NamedTuple):
    """What a replica found when it started."""

    info: EngineInfo
    model_hash: str  # of its config, its tokenizer and its other small files
    fingerprint: str  # of its weight files
    is_merged: bool  # it started from an adapter's folder
    platform: dict[str, str]  # what its bits depend on; empty without `batch_invariant`

    def require_same_platform(self, first: "Identity", index: int) -> None:
        for name, own in self.platform.items():
            if own != first.platform[name]:
                raise EngineError(
                    f"batch_invariant needs the same {name} in every replica, but replica {index} "
                    f"has {own} and replica 0 started with {first.platform[name]}"
                )


class Description(NamedTuple):
    """All that the front end needs in order to check input, so that it opens no file or device."""

    input_fields: dict[str, Any]
    naming: Naming

    def input_processor(self, max_model_len: int) -> InputProcessor:
        inputs = InputProcessor(**self.input_fields, max_model_len=max_model_len, grammars=None)
        if inputs.tokenizer:
            inputs.grammars = GrammarCompiler(inputs.tokenizer, inputs.vocab_size, inputs.eos_ids)
        return inputs


class ReplicaEngine(LocalEngine):
    """`Replica.call` can send any method that gives a future to wherever this runs."""

    def __init__(self, launch: Launch) -> None:
        with FewerCollections():
            super().__init__(
                launch.model, launch.options, Team(), launch.warms_up, launch.in_background
            )
        self._store, self._naming = self._parts.weights, self._parts.weights.loader.naming
        digest = hashlib.sha256()
        for name, content in sorted(self._small_files.items()):
            digest.update(name.encode() + hashlib.sha256(content).digest())
        is_merged = any(x.unmerged for x in self._store.first_source.writes.values())
        found = digest.hexdigest(), self._store.first_fingerprint, is_merged
        platform = {
            "kind of device": self.info.devices,
            "version of JAX": jax.__version__,
            "version of jaxllm": __version__,
        }
        self.identity = Identity(
            self.info, *found, platform if launch.options.batch_invariant else {}
        )

    def describe(self) -> Future[Description]:
        names = {x.name for x in fields(self.inputs) if x.name[0] != "_"}
        given = {name: getattr(self.inputs, name) for name in names - {"grammars", "max_model_len"}}
        return self._loop.call("describing", lambda: Description(given, self._naming))

    def warm_up_aside(self, programs: list[tuple[str, int]] | None) -> Future[None]:
        return in_thread("jaxllm-warm-up", lambda: self.warm_up(programs))

    def sleep_deeply(self) -> Future[SleepReport]:
        return self._loop.change("sleep", lambda: self._sleeper.sleep_without_loss(2))

    def write_weights(self, weights: list[StoredTensor] | Path, version: str) -> Future[str]:
        def update() -> str:
            source = weights if isinstance(weights, Path) else TensorSource(weights, self._naming)
            return self._updater.update_weights(source, version)

        return self._loop.change("update_weights", update)

    def latest_update(self) -> Future[Written]:
        return self._loop.change("update_weights", lambda: self._updater.latest)

    def forget_weights(self, names: Iterable[str] | None, version: str) -> Future[None]:
        """It generates nothing until an update has supplied them. None is all of them."""

        def forget() -> None:
            self._store.forget(self._naming.units(self._naming.shapes if names is None else names))
            self._parts.engine.weight_version = version

        return self._loop.change("forgetting weights", forget)

    def missing_weights(self) -> Future[list[str]]:
        look = partial(self._store.absent_names, with_draft=True)
        return self._loop.change("looking for weights", look)

    def read_weights(self, names: Collection[str]) -> Future[dict[str, np.ndarray]]:
        def read() -> dict[str, np.ndarray]:
            tensors = self._store.logical_tensors()
            return {x.name: np.asarray(x.read(ALL_ROWS)) for x in tensors if x.name in names}

        return self._loop.change("reading weights", read)

    def fingerprint_of(self, saved: Path) -> Future[str]:
        return self._loop.change("saving", lambda: self._updater.open_saved(saved).fingerprint())

    def adopt_saved(self, saved: Path, fingerprint: str) -> Future[None]:
        return self._loop.change("saving", lambda: self._updater.adopt_saved(saved, fingerprint))
