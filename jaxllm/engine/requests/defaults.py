"""What a checkpoint says about generating: its stop ids and sampling."""

import os
from dataclasses import dataclass
from typing import Any

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.folder import GENERATION_FILE, ModelFolder
from jaxllm.models.hf_config.config import whole
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.tokenizer import Tokenizer

_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
# Fields that change what transformers generates, each with the value at which it does not.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "typical_p": 1,
}


@dataclass(frozen=True)
class GenerationDefaults:
    params: SamplingParams  # for a request that has none
    max_new_tokens: int | None
    suppressed_ids: frozenset[int]


def read_eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The files often disagree, and any of their ids ends a turn."""
    generation = checkpoint.folder.read_json(GENERATION_FILE)
    declared = {
        "config.json": checkpoint.config.get("eos_token_id"),
        "config.json's language model": checkpoint.config.language_model().get("eos_token_id"),
        GENERATION_FILE: generation.get("eos_token_id"),
        "the tokenizer": tokenizer and tokenizer.eos_token_id,
    }
    size = checkpoint.model.vocab_size
    found = (_token_ids(f"eos_token_id in {origin}", x, size) for origin, x in declared.items())
    return frozenset().union(*found)


def read_generation_defaults(
    folder: ModelFolder, vocab_size: int, options: EngineOptions
) -> GenerationDefaults:
    """The tokens that a model suppresses stay so, wherever the sampling comes from."""
    own, overrides = folder.read_json(GENERATION_FILE), options.override_generation_config or {}
    generation = {} if options.generation_config == "vllm" else own
    origin = folder.describe(GENERATION_FILE)
    if options.generation_config not in ("auto", "vllm"):
        path = os.path.expanduser(options.generation_config)
        if not os.path.isfile(origin := os.path.join(path, GENERATION_FILE)):
            expected = f"auto, vllm, or a folder that holds {GENERATION_FILE}"
            check.refuse("generation_config", expected, options.generation_config)
        generation = ModelFolder(path).read_json(GENERATION_FILE)
    if overrides:
        generation, origin = generation | dict(overrides), f"{origin} with its overrides"
    if unknown := sorted(map(str, overrides.keys() - _SAMPLING_FIELDS.keys())):
        logger.warning("override_generation_config: %s will not be applied", ", ".join(unknown))
    fields = {ours: whole(generation.get(theirs)) for theirs, ours in _SAMPLING_FIELDS.items()}
    try:
        if fields["max_tokens"] is not None:
            check.integer("max_tokens", fields["max_tokens"], 1)
        params = SamplingParams(**{name: x for name, x in fields.items() if x is not None})
    except InvalidArgumentError as error:
        raise CheckpointError(f"{origin}: {error}") from None
    if unused := [
        name for name, off in _NOT_APPLIED.items() if generation.get(name) not in (None, off)
    ]:
        logger.warning("%s: %s will not be applied", GENERATION_FILE, ", ".join(unused))
    name = "suppress_tokens"
    suppressed = _token_ids(f"{name} in {GENERATION_FILE}", own.get(name), vocab_size)
    return GenerationDefaults(params, fields["max_tokens"], suppressed)


def _token_ids(name: str, value: Any, vocab_size: int) -> frozenset[int]:
    """It leaves out ids that the model could never give."""
    ids = list(map(whole, [] if value is None else value if isinstance(value, list) else [value]))
    if any(type(id_) is not int for id_ in ids):
        raise CheckpointError(f"{name} must be token ids, got {value!r:.80}")
    return frozenset(id_ for id_ in ids if 0 <= id_ < vocab_size)
