"""The first stage of start-up: reads and checks a model's small files."""

import hashlib
import json
import os
from collections.abc import Collection
from dataclasses import fields, replace

import jax

import jaxllm._checks as check
from jaxllm._version import __version__
from jaxllm.engine.drafting import attach_draft
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.defaults import read_eos_ids, read_generation_defaults
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.media.inputs import MediaInputs
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.contents.pooling_files import Pooling, read_pooling
from jaxllm.files.contents.tokenizer_files import read_chat_templates, read_tokenizer
from jaxllm.files.contents.towers import open_towers
from jaxllm.files.export.saving import draft_files, processor_files, small_files
from jaxllm.files.folder import CONFIG_FILE
from jaxllm.files.opening import find_folder
from jaxllm.media.processor import Modality
from jaxllm.models import find_family
from jaxllm.runtime.devices import Devices
from jaxllm.runtime.hosts.team import Team
from jaxllm.text.chat_template import compile_template, read_template
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.parsers.choice import choose_parsers

# Options that only process 0 uses, or that each process has its own value of.
_MAY_DIFFER = frozenset(
    {"node_rank", "master_addr", "use_tqdm_on_load", "tokenizer", "chat_template", "hf_overrides"}
    | {"generation_config", "override_generation_config", "speculative_config"}
)


class ModelFiles:
    """All that can be read and refused before the device's memory is touched."""

    def __init__(
        self, model: str | os.PathLike[str], options: EngineOptions, devices: Devices, team: Team
    ) -> None:
        self.checkpoint = checkpoint = Checkpoint(
            model,
            dtype=options.dtype,
            revision=options.revision,
            hf_overrides=options.hf_overrides,
            load_format=options.load_format,
            quantization=options.quantization,
            device=devices.local[0],
            only_embeds=options.only_embeds,
            batch_invariant=options.batch_invariant,
        )
        self.pooling = choose_pooling(checkpoint, options)
        self.generation_obstacle = _generation_obstacle(checkpoint, options)
        _require_same_start(team, options, checkpoint, self.pooling)
        self.tokenizer, self.templates, folder, own_template = None, {}, checkpoint.folder, None
        if not options.skip_tokenizer_init:
            if options.tokenizer not in (None, model):
                folder = find_folder(options.tokenizer or "")
            self.tokenizer = read_tokenizer(folder)
            if options.chat_template is None:
                self.templates = read_chat_templates(folder)
            else:
                self.templates["default"] = own_template = read_template(options.chat_template)
                compile_template(own_template)
        self.defaults = read_generation_defaults(
            checkpoint.folder, checkpoint.model.vocab_size, options
        )
        self.eos_ids = read_eos_ids(checkpoint, self.tokenizer)
        # What the engine needs has been read by now, so the rest must not stop it.
        self.small_files = small_files(checkpoint, folder, own_template, skips_unreadable=True)
        self.checkpoint, self.draft_rules = attach_draft(
            checkpoint, options, self.tokenizer, devices.count
        )
        self.small_files = {**self.small_files, **draft_files(self.checkpoint)}
        if options.speculative_config is not None:
            _require_same_draft(team, self.checkpoint)
        self._team, self._files_for_text = team, self.small_files

    def open_towers(self, modalities: Collection[Modality]) -> dict[Modality, str]:
        """`checkpoint` then has these towers and no others. Gives why any could not be opened.

        Every process of a team must call it, and they keep the towers that all could open.
        """
        checkpoint, obstacles = open_towers(self.checkpoint.with_towers({}), modalities)
        by_host = self._team.gather("towers", list(checkpoint.towers))
        shared = {k: x for k, x in checkpoint.towers.items() if all(k in own for own in by_host)}
        for modality in checkpoint.towers.keys() - shared.keys():
            obstacles[modality] = f"another host could not open the {modality} tower"
        self.checkpoint = checkpoint.with_towers(shared)
        self.small_files = {**self._files_for_text, **processor_files(self.checkpoint)}
        return obstacles

    def input_processor(
        self, media: MediaInputs, max_model_len: int, max_logprobs: int
    ) -> InputProcessor:
        tokenizer, vocab_size = self.tokenizer, self.checkpoint.model.vocab_size
        grammars = GrammarCompiler(tokenizer, vocab_size, self.eos_ids) if tokenizer else None
        parsers = choose_parsers(
            find_family(self.checkpoint.config).parsers, self.templates.values()
        )
        return InputProcessor(
            tokenizer,
            vocab_size,
            max_model_len,
            media,
            chat_templates=self.templates,
            defaults=self.defaults,
            grammars=grammars,
            eos_ids=self.eos_ids,
            parsers=parsers,
            pooling=self.pooling,
            hidden_size=self.checkpoint.model.hidden_size,
            generation_obstacle=self.generation_obstacle,
            max_logprobs=max_logprobs,
        )


def choose_pooling(checkpoint: Checkpoint, options: EngineOptions) -> Pooling:
    if options.only_generates:
        return Pooling(obstacle="embeddings are off, since the engine was started only to generate")
    overrides = options.pooling_overrides()
    if "dimensions" in overrides:
        check.integer("dimensions", overrides["dimensions"], 1, checkpoint.model.hidden_size)
    found = read_pooling(checkpoint.folder, checkpoint.config, overrides)
    if found.obstacle and options.only_embeds:
        raise CheckpointError(found.obstacle)
    if options.batch_invariant and found.kind == "MEAN" and not found.obstacle:
        raise InvalidArgumentError(
            "batch_invariant cannot be combined with MEAN pooling, whose sum follows the chunks"
        )
    return replace(found, max_length=None) if options.max_model_len else found


def _generation_obstacle(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    if checkpoint.has_head:
        is_off = options.only_embeds
        return "generation is off, since the engine was started only to embed" if is_off else None
    obstacle = f"{checkpoint.folder.name!r} has no lm_head, so it can embed but cannot generate"
    if options.only_generates:
        raise CheckpointError(obstacle)
    return obstacle


def _require_same_start(
    team: Team, options: EngineOptions, checkpoint: Checkpoint, pooling: Pooling
) -> None:
    if team.size == 1:
        return
    own = {x.name: repr(getattr(options, x.name)) for x in fields(options)}
    config = json.dumps(checkpoint.config.fields, default=str).encode()
    start = {name: value for name, value in own.items() if name not in _MAY_DIFFER} | {
        "the hash of the model's config": hashlib.sha256(config).hexdigest()[:12],
        "speculative_config": repr(options.speculation()),
        "the model's pooling": "none" if pooling.obstacle else pooling.kind,
        "the device": checkpoint.device.device_kind,
        "JAX's version": jax.__version__,
        "jaxllm's version": __version__,
    }
    _require_alike(team, "settings", start)


def _require_same_draft(team: Team, checkpoint: Checkpoint) -> None:
    draft = checkpoint.draft
    own = hashlib.sha256(draft.files.get(CONFIG_FILE, b"")).hexdigest()[:12] if draft else "none"
    _require_alike(team, "drafts", {"the hash of the draft's config": own})


def _require_alike(team: Team, topic: str, values: dict[str, str]) -> None:
    if difference := team.differences(topic, values):
        raise InvalidArgumentError(f"every process must be started alike: {difference}")
