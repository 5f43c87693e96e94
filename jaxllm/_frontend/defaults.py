"""What a checkpoint says about generating: its stop ids and sampling."""

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.models.config import whole
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.weights.checkpoint import Checkpoint
from jaxllm.weights.folder import GENERATION_FILE, ModelFolder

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


def read_eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The files often disagree, and any of their ids ends a turn."""
    generation = checkpoint.folder.read_json(GENERATION_FILE)
    declared = {
        "config.json": checkpoint.config.get("eos_token_id"),
        "config.json's language model": checkpoint.config.language_model().get("eos_token_id"),
        GENERATION_FILE: generation.get("eos_token_id"),
        "the tokenizer": tokenizer and tokenizer.eos_token_id,
    }
    eos_ids: set[int] = set()
    for origin, value in declared.items():
        ids = [] if value is None else value if isinstance(value, list) else [value]
        ids = list(map(whole, ids))
        if any(type(id_) is not int for id_ in ids):
            raise CheckpointError(f"eos_token_id in {origin} must be token ids, got {value!r:.80}")
        eos_ids.update(ids)
    return frozenset(id_ for id_ in eos_ids if 0 <= id_ < checkpoint.model.vocab_size)


def read_default_sampling(folder: ModelFolder) -> SamplingParams:
    generation = folder.read_json(GENERATION_FILE)
    fields = {ours: whole(generation.get(theirs)) for theirs, ours in _SAMPLING_FIELDS.items()}
    try:
        return SamplingParams(
            **{name: value for name, value in fields.items() if value is not None}
        )
    except InvalidArgumentError as error:
        raise CheckpointError(f"{folder.describe(GENERATION_FILE)}: {error}") from None
