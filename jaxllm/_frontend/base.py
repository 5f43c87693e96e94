"""Starts an engine and owns its thread."""

import os
import weakref
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax

from jaxllm import _checks as check
from jaxllm._frontend import defaults
from jaxllm._frontend.inputs import InputProcessor
from jaxllm.engine.compiler import default_jax_settings
from jaxllm.engine.core import Engine
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.thread import EngineThread, as_jaxllm_error
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.chat_template import compile_template, read_template
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.folder import ModelFolder


class Frontend:
    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        options = EngineOptions.from_keywords(keywords)
        checkpoint = Checkpoint(
            model,
            dtype=options.dtype,
            revision=options.revision,
            hf_overrides=options.hf_overrides,
            load_format=options.load_format,
        )
        tokenizer, templates = None, {}
        if not options.skip_tokenizer_init:
            is_separate = options.tokenizer not in (None, model)
            folder = ModelFolder(options.tokenizer or "") if is_separate else checkpoint.folder
            tokenizer = defaults.read_tokenizer(folder)
            if options.chat_template is None:
                templates = defaults.read_chat_templates(folder)
            else:
                templates = {"default": read_template(options.chat_template)}
                compile_template(templates["default"])
        default_params = defaults.read_default_sampling(checkpoint.folder)
        eos_ids = defaults.read_eos_ids(checkpoint, tokenizer)

        try:
            with default_jax_settings():
                engine = Engine(checkpoint, options, tokenizer, eos_ids)
        except jax.errors.JaxRuntimeError as error:
            raise as_jaxllm_error("start-up", error) from error
        vocab_size, max_model_len = checkpoint.model.vocab_size, engine.capacity.max_model_len
        self._inputs = InputProcessor(
            tokenizer, templates, default_params, vocab_size, max_model_len
        )
        self._thread = EngineThread(engine)
        # The thread does not refer to us, so dropping the last reference frees the device.
        weakref.finalize(self, self._thread.close).atexit = False

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings from `generation_config.json`, used when a request gives none."""
        return replace(self._inputs.default_params)

    def close(self) -> None:
        """Ends every request and frees the device. Repeating it is harmless."""
        self._thread.close()

    def _start_sleep(self, level: int) -> Future[None]:
        return self._thread.call("sleep", check.integer("level", level, 1, 2))

    def _warm_up(self) -> None:
        """On the caller's thread, so that Ctrl-C stops it and requests keep running."""
        self._thread.check_open()
        try:
            self._thread.engine.compiler.compile()
        except jax.errors.JaxRuntimeError as error:
            raise as_jaxllm_error("warm-up", error) from error
