"""Opens a checkpoint: its config, the abstract model, and the source of its tensors."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError
from jaxllm.files.adapters.adapted_folder import AdaptedFolder
from jaxllm.files.adapters.merging import Rounding
from jaxllm.files.contents import tower_tensors
from jaxllm.files.contents.headless import BaseModelNaming, as_base_model, as_causal_lm, lacks_head
from jaxllm.files.contents.pooling_files import has_pooling_files
from jaxllm.files.contents.tied_head import has_own_head, names_head
from jaxllm.files.dummy import random_tensors
from jaxllm.files.folder import CONFIG_FILE, ModelFolder
from jaxllm.files.gguf.folder import GGUFFolder
from jaxllm.files.naming import HEAD, DraftNaming, Naming, without_wrapper
from jaxllm.files.opening import (
    BASE_FIELD,
    Stored,
    find_base,
    find_folder,
    read_config,
    scheme_of,
    stored_tensors,
)
from jaxllm.files.quantization.detection import quantize_model
from jaxllm.files.quantization.scheme import (
    ONLINE_FP8_CONFIG,
    Scheme,
    check_requested,
    read_scheme,
    zero_offset,
)
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import equal_on_host
from jaxllm.layers.proposer import Proposer
from jaxllm.media.processor import Modality, Processor
from jaxllm.models import build_model, find_family, with_exact_architectures
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.tower import Tower, TowerSpec

_LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")
_DTYPES = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "half": jnp.float16,
    "float32": jnp.float32,
    "float": jnp.float32,
}


class Draft(NamedTuple):
    """A proposer, and where its weights are. Every tensor's name has the proposer's prefix."""

    proposer: Proposer
    naming: DraftNaming | None = None  # n-grams have no weights
    stored: Stored | None = None  # None if there are no files, or they lack it
    is_dummy: bool = False
    files: Mapping[str, bytes] = {}  # to save in its subfolder
    scheme: Scheme | None = None  # that is still to be applied to the proposer
    constants: Mapping[str, np.ndarray] = {}  # of one that has been applied


class OpenTower(NamedTuple):
    spec: TowerSpec
    tower: Tower  # with shapes in place of weights
    processor: Processor


class Checkpoint:
    def __init__(
        self,
        name: str | os.PathLike[str] | ModelFolder,
        *,
        dtype: Any,
        revision: str | None,
        hf_overrides: Mapping[str, Any] | None,
        load_format: str,
        quantization: str | None = None,
        device: jax.Device | None = None,
        only_embeds: bool = False,
        keeps_dtypes: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        """With `keeps_dtypes`, an adapter's sums are rounded as the base's files are."""
        is_name = isinstance(name, str | os.PathLike) and os.fspath(name)
        if not (is_name or isinstance(name, ModelFolder)):
            check.refuse("model", "a hub id, a folder or a GGUF file", name)
        if not isinstance(revision, str | None):
            check.refuse("revision", "a branch, tag or commit", revision)
        if not isinstance(hf_overrides, Mapping | None):
            check.refuse("hf_overrides", "a dict of config fields", hf_overrides)
        self._is_dummy = check.choice("load_format", load_format, _LOAD_FORMATS) == "dummy"
        self._device = device
        self.dtype = _resolve_dtype(dtype, lambda: self.device)
        self.folder = name if isinstance(name, ModelFolder) else find_folder(name, revision)
        self._weights_folder, overrides = self.folder, dict(hf_overrides or {})
        if self.folder.is_adapter():
            self._weights_folder = find_base(self.folder, overrides.pop(BASE_FIELD, None))
            self.folder = AdaptedFolder(self.folder, self._weights_folder)
        is_ours = self.folder.is_orbax()  # a newer format is refused before its config is misread
        self.config = read_config(self.folder, required=True).with_overrides(overrides)
        whole = as_causal_lm(self.config)
        self.config = whole or self.config
        # Whether anything shows that it is meant for embeddings. Only then may it lack a head.
        self._embeds = bool(whole) or only_embeds or has_pooling_files(self.folder)
        if is_ours:
            self.config = with_exact_architectures(self.config)
        self.model = build_model(self.config, self.dtype, self.folder.describe(CONFIG_FILE))
        self.scheme = scheme_of(self.folder, self.config)
        if quantization is not None:
            check_requested(quantization, self.scheme)
        self._is_online = quantization is not None and self.scheme is None
        if self._is_online:
            self.config = self.config.with_fields(quantization_config=ONLINE_FP8_CONFIG)
            scheme = read_scheme(self.config, HFConfig({}))
            self.scheme = scheme and replace(scheme, is_online=True)
        self._constants: dict[str, np.ndarray] = {}
        self._stored: Stored | None = None
        self._ties_are_checked = False
        self.draft: Draft | None = None
        self.towers: Mapping[Modality, OpenTower] = {}
        self.has_head = not (whole or (self._embeds and self._lacks_head()))
        if not self.has_head:
            self._rebuild(tie_word_embeddings=True)
        elif self.model.tied_weights() and self._has_own_head():
            logger.warning("the config ties lm_head to the embedding, but they differ; using both")
            self._rebuild(tie_word_embeddings=False)
        if isinstance(self.folder, AdaptedFolder) and not self._is_dummy:
            self._merge(
                self.folder, Rounding(None if keeps_dtypes else self.dtype, batch_invariant)
            )
        if self.scheme:
            self._quantize(self.scheme)

    @property
    def device(self) -> jax.Device:
        """Only on request, since a process that just reads files must not start JAX's backend."""
        return self._device or jax.local_devices()[0]

    @cached_property
    def naming(self) -> Naming:
        return self._naming(self._constants)

    def with_draft(self, draft: Draft) -> "Checkpoint":
        """A copy whose model holds the proposer. It checks the draft's tensors."""
        both = copy.copy(self)
        vars(both).pop("naming", None)
        both.model, both.draft = nnx.clone(self.model), draft
        both.model.attach(draft.proposer)
        both._constants = self._constants | dict(draft.constants)
        if draft.scheme and draft.naming:
            stored, prefix = draft.stored and draft.stored[0], draft.naming.prefix
            plain = both._naming({})
            both._constants |= quantize_model(both.model, draft.scheme, plain, stored, prefix)
        both._open_draft(seed=0)
        return both

    def with_towers(self, towers: Mapping[Modality, OpenTower]) -> "Checkpoint":
        """A copy whose naming and tensors cover these towers. Its model is the same."""
        if not (towers or self.towers):
            return self
        both = copy.copy(self)
        vars(both).pop("naming", None)
        both.towers = towers
        return both

    def tower_misfit(self, tower: OpenTower) -> str | None:
        """Why the files cannot fill the tower. Nothing is downloaded if an index can tell."""
        if self._is_dummy:
            return None
        folder, modality = self._weights_folder, tower.spec.modality
        naming = self.with_towers({modality: tower}).naming
        if folder.has_weights() or (names := folder.indexed_tensors()) is None:
            return tower_tensors.misfit(naming, modality, self._listed()[0])
        return tower_tensors.lack(naming, modality, names)

    def list_stored(self) -> Stored | None:
        """None for dummy weights, unless their files are here already."""
        if not self._is_dummy or self._weights_folder.has_weights():
            return self._listed()
        return self._stored

    def as_saved(self, config: HFConfig) -> HFConfig:
        """`config` is its own, or one that follows from that."""
        return config if self.has_head else as_base_model(config)

    def open_tensors(self, seed: int) -> TensorSource:
        source = self._open_own(seed)
        return source.joined(own) if (own := self._open_draft(seed)) else source

    def _listed(self) -> Stored:
        """It downloads the weights, if they are not here."""
        self._stored = self._stored or stored_tensors(self._weights_folder)
        return self._stored

    def _open_draft(self, seed: int) -> TensorSource | None:
        draft, naming = self.draft, self.naming
        if draft and draft.is_dummy:
            return TensorSource(random_tensors(self.model, naming, seed, of_draft=True), naming, {})
        if not (draft and draft.stored):
            return None
        source = TensorSource(draft.stored[0], naming, draft.stored[1], self._is_online)
        source.require_all(of_draft=True)
        return source

    def _open_own(self, seed: int) -> TensorSource:
        naming = self.naming
        if self._is_dummy:
            return TensorSource(random_tensors(self.model, naming, seed), naming, {})
        tensors, stamps = self._stored or stored_tensors(self._weights_folder)
        if naming.draft:
            tensors = [
                x for x in tensors if not without_wrapper(x.name).startswith(naming.draft.prefix)
            ]
        tensors = tower_tensors.without_misfits(naming, tensors)
        source = TensorSource(tensors, naming, stamps, self._is_online)
        source.require_all()
        if not self._ties_are_checked:
            source.check_ties(equal_on_host)
        return source

    def _naming(self, constants: Mapping[str, np.ndarray]) -> Naming:
        skipped = find_family(self.config).skipped + (() if self.has_head else (HEAD,))
        kind = BaseModelNaming if self._embeds else Naming
        draft = self.draft.naming if self.draft else None
        towers = [(own.spec, own.tower) for own in self.towers.values()]
        return kind(self.model, skipped, constants, zero_offset(self.scheme), draft, towers)

    def _rebuild(self, **overrides: Any) -> None:
        self.config = self.config.with_overrides(overrides)
        self.model = build_model(self.config, self.dtype)

    def _merge(self, folder: AdaptedFolder, rounding: Rounding) -> None:
        if size := folder.saved_vocabulary_size(self._naming({})):
            self._rebuild(vocab_size=size)
        is_quantized = bool(self.scheme) and not self._is_online
        changes = folder.read_changes(naming := self._naming({}))  # before the base is downloaded
        tensors, stamps = self._listed()
        merged = folder.merge(changes, tensors, naming, rounding, is_quantized)
        self._stored = merged, {**stamps, **folder.stamps}
        if changes.unties:
            self._rebuild(tie_word_embeddings=False)

    def _lacks_head(self) -> bool:
        """Weights are downloaded for this only if they will be needed, and there is no index."""
        folder = self._weights_folder
        if isinstance(folder, GGUFFolder):
            return False
        with suppress(CheckpointError):  # `open_tensors` reports it, if the files are needed
            names = None if folder.is_orbax() else folder.indexed_tensors()
            if names is None and (folder.has_weights() or not self._is_dummy):
                names = [tensor.name for tensor in self._listed()[0]]
            return names is not None and lacks_head(names, bool(self.model.tied_weights()))
        return False

    def _has_own_head(self) -> bool:
        """Weights are downloaded for this only if an index does not rule it out."""
        folder = self._weights_folder
        if isinstance(folder, GGUFFolder):  # its config follows from its tensors
            return False
        with suppress(CheckpointError):  # `open_tensors` reports it, if the files are needed
            if not folder.has_weights():
                names = folder.indexed_tensors()
                if self._is_dummy or (names is not None and not any(map(names_head, names))):
                    return False
            stored = stored_tensors(folder)
            is_own = has_own_head(self.model, stored[0], by_sample=self._is_dummy)
            self._stored, self._ties_are_checked = stored, True
            return is_own
        return False

    def _quantize(self, scheme: Scheme) -> None:
        """Dummy weights take the formats of any files, so that an update from those fits."""
        plain = self._naming({})
        stored = found[0] if (found := self.list_stored()) else None
        if not stored and isinstance(self._weights_folder, GGUFFolder):
            stored = self._weights_folder.list_tensors()
        self._constants = quantize_model(self.model, scheme, plain, stored)


def _resolve_dtype(dtype: Any, device: Callable[[], jax.Device]) -> np.dtype:
    # Also takes the dtype objects of JAX, NumPy and torch.
    name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    if check.choice("dtype", name, ("auto", *_DTYPES)) == "auto":
        name = "float32" if device().platform == "cpu" else "bfloat16"
    return np.dtype(_DTYPES[name])
