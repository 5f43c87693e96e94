"""Starts an engine and owns its thread."""

import gc
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax

import jaxllm._checks as check
from jaxllm._display import html_table
from jaxllm._reporting import format_bytes
from jaxllm.engine.core import Engine
from jaxllm.engine.loop import EngineThread, as_jaxllm_error
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests import defaults
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.errors import EngineClosedError, EngineStalledError
from jaxllm.files.checkpoint import Checkpoint, find_folder
from jaxllm.files.saving import check_target, small_files
from jaxllm.files.tokenizer_files import read_chat_templates, read_tokenizer
from jaxllm.models import find_family
from jaxllm.outputs import SleepReport
from jaxllm.runtime.devices import Devices, total_bytes
from jaxllm.runtime.hosts.joining import abandon_start, join
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.topology import choose_devices, require_same_start
from jaxllm.sampling_params import SamplingParams
from jaxllm.sleep import notebook
from jaxllm.sleep.lockstep import Follower, Leader
from jaxllm.sleep.sleeper import MODES, TAGS, Sleeper
from jaxllm.text.chat_template import compile_template, read_template
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.weights.updates import prepare_update

_MAX_VERSION_LENGTH = 256


class Frontend:
    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        options, team = EngineOptions.from_keywords(keywords), Team()
        if options.nnodes > 1:
            address = options.master_addr, options.master_port
            team = join(*address, options.node_rank, options.nnodes, options.step_timeout)
        try:
            self._start(model, options, team)
        except (Exception, KeyboardInterrupt) as error:
            abandon_start(team, error)
            raise

    def _start(self, model: str | os.PathLike[str], options: EngineOptions, team: Team) -> None:
        devices = choose_devices(options)
        checkpoint = Checkpoint(
            model,
            dtype=options.dtype,
            revision=options.revision,
            hf_overrides=options.hf_overrides,
            load_format=options.load_format,
            quantization=options.quantization,
            device=devices.local[0],
        )
        require_same_start(team, options, checkpoint)
        tokenizer, templates, folder, own_template = None, {}, checkpoint.folder, None
        if not options.skip_tokenizer_init:
            if options.tokenizer not in (None, model):
                folder = find_folder(options.tokenizer or "")
            tokenizer = read_tokenizer(folder)
            if options.chat_template is None:
                templates = read_chat_templates(folder)
            else:
                templates["default"] = own_template = read_template(options.chat_template)
                compile_template(own_template)
        generation = defaults.read_generation_defaults(
            checkpoint.folder, checkpoint.model.vocab_size
        )
        eos_ids = defaults.read_eos_ids(checkpoint, tokenizer)
        # What the engine needs has been read by now, so the rest must not stop it.
        self._small_files = small_files(checkpoint, folder, own_template, skips_unreadable=True)
        self._name, self._sleep_level = checkpoint.folder.name, options.sleep_level
        self._model_type = find_family(checkpoint.config).model_types[0]
        self._device = f"{checkpoint.dtype} on {devices}"

        notebook.make_way()
        if checkpoint.device.platform == "gpu":
            gc.collect()  # an engine that was dropped may be part of a cycle
        engine, sleeper = _start_engine(checkpoint, options, devices, team, tokenizer, eos_ids)
        if isinstance(sleeper, Follower):
            sleeper.follow()
        vocab_size, max_model_len = checkpoint.model.vocab_size, engine.capacity.max_model_len
        grammars = GrammarCompiler(tokenizer, vocab_size, eos_ids) if tokenizer else None
        self._inputs = InputProcessor(
            tokenizer, templates, generation, vocab_size, max_model_len, grammars
        )
        self._thread = EngineThread(engine, sleeper, options.step_timeout)
        notebook.note_cell(self._thread)
        # The thread does not refer to us, so dropping the last reference frees the device.
        weakref.finalize(self, self._thread.close).atexit = False

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings from `generation_config.json`, used when a request gives none."""
        return replace(self._inputs.defaults.params)

    def close(self) -> None:
        """Ends every request and frees the device. Repeating it is harmless."""
        self._thread.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}, {self._device}, {self._state()}>"

    def _repr_html_(self) -> str:
        engine = self._thread.engine
        capacity, weight_bytes = engine.capacity, total_bytes(engine.weights.loader.layout.shapes)
        each = " on each device" if engine.compiler.devices.count > 1 else ""
        rows = {
            "state": self._state(),
            "runs in": self._device,
            "weights": f"{format_bytes(weight_bytes)}{each}, version {engine.weight_version}",
            "cache": format_bytes(total_bytes(engine.programs.state_shapes)) + each,
            "limits": f"{capacity.max_num_seqs} sequences; {capacity.max_model_len:,} tokens",
        }
        return html_table(f"{type(self).__name__}: {self._name}", rows.items())

    def _state(self) -> str:
        try:
            self._thread.check_open()
        except EngineClosedError:
            return "closed"
        except EngineStalledError:
            return "stalled"
        return "asleep" if self._thread.engine.is_sleeping else "awake"

    def _start_sleep(self, level: int | None, mode: str) -> Future[SleepReport]:
        level = self._sleep_level if level is None else check.integer("level", level, 0, 2)
        return self._thread.change("sleep", level, check.choice("mode", mode, MODES))

    def _start_wake(self, tags: str | Iterable[str] | None) -> Future[SleepReport]:
        if not isinstance(tags, Iterable | None):
            check.refuse("tags", "a list of tags", tags)
        tags = TAGS if tags is None else [tags] if isinstance(tags, str) else tags
        return self._thread.change("wake_up", {check.choice("each tag", x, TAGS) for x in tags})

    def _start_update(self, weights: Any, version: str | int | None) -> Future[str]:
        self._thread.check_open()
        if version is not None and not isinstance(version, str):
            version = str(check.integer("weight_version, unless a string,", version, 0))
        if version is not None and not 0 < len(version) <= _MAX_VERSION_LENGTH:
            check.refuse("weight_version", f"1 to {_MAX_VERSION_LENGTH} characters", version)
        checked = prepare_update(weights, self._thread.engine.weights.loader.naming)
        return self._thread.change("update_weights", checked, version)

    def _start_save(self, path: str | os.PathLike[str]) -> Future[None]:
        return self._thread.change("save_checkpoint", check_target(path), self._small_files)

    def _warm_up(self) -> None:
        """On the caller's thread, so that Ctrl-C stops it and requests keep running."""
        self._thread.check_open()
        try:
            self._thread.engine.compiler.compile()
            self._thread.engine.weights.loader.warm_up()
        except jax.errors.JaxRuntimeError as error:
            raise as_jaxllm_error("warm-up", error) from error
        if self._inputs.grammars:
            self._inputs.grammars.warm_up()


def _start_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    devices: Devices,
    team: Team,
    tokenizer: Tokenizer | None,
    eos_ids: frozenset[int],
) -> tuple[Engine, Sleeper]:
    try:
        with default_jax_settings():
            engine = Engine(checkpoint, options, devices, team, tokenizer, eos_ids)
            sleeper = (Follower if team.rank else Leader if team.size > 1 else Sleeper)(engine)
            if options.enable_sleep_mode:
                sleeper.memory.warn_of_allocator()
            sleeper.start(makes_host_copy=options.enable_sleep_mode and options.sleep_level == 1)
    except jax.errors.JaxRuntimeError as error:
        raise as_jaxllm_error("start-up", error) from error
    return engine, sleeper
