"""Makes the proposer that `speculative_config` asks for, and gives it to the model."""

from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.speculative_config import DraftRules, SpeculativeConfig
from jaxllm.errors import CheckpointError, DraftMismatchError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint, Draft, find_folder
from jaxllm.files.draft_folder import open_small_model
from jaxllm.files.folder import ModelFolder
from jaxllm.models.drafts.ngram import NGram
from jaxllm.models.splitting import split_model
from jaxllm.text.tokenizer import Tokenizer


class _NotSavedError(CheckpointError):
    """The draft could have come with the checkpoint, and did not."""


def attach_draft(
    target: Checkpoint, options: EngineOptions, tokenizer: Tokenizer | None, num_devices: int
) -> tuple[Checkpoint, DraftRules]:
    """Gives `target` itself if the engine is to run without speculation."""
    if (config := options.speculation()) is None:
        return target, DraftRules()
    try:
        if options.only_embeds or not target.has_head:
            raise InvalidArgumentError(
                f"speculative_config is for generation, but {target.folder.name!r} only embeds"
            )
        draft = _open_draft(target, config, options, tokenizer)
        checkpoint, rules = target.with_draft(draft), config.rules(draft.proposer.num_drafts)
        _require_split(target, checkpoint, num_devices)
    except DraftMismatchError:
        raise
    except InvalidArgumentError as error:
        if options._needs_draft and not isinstance(error, _NotSavedError):
            raise
        logger.warning("speculative decoding is off: %s", error)
        return target, DraftRules()
    config.log_ignored()
    if rules.synthetic_rates is not None:
        logger.warning("acceptance is synthetic: the text is wrong, and only its timing counts")
    return checkpoint, rules


def _open_draft(
    target: Checkpoint,
    config: SpeculativeConfig,
    options: EngineOptions,
    tokenizer: Tokenizer | None,
) -> Draft:
    if config.method == "ngram":
        max_length = options.max_model_len or target.model.max_length
        return Draft(NGram(_num_drafts(config), *config.lookup, max_length))
    folder = _find_draft(target, config)
    load_format = config.load_format or ("dummy" if options.load_format == "dummy" else "auto")
    return open_small_model(
        target, tokenizer, folder, _num_drafts(config), load_format, options.seed
    )


def _find_draft(target: Checkpoint, config: SpeculativeConfig) -> ModelFolder:
    """As in vLLM, a draft that is not named may be in a subfolder with its method's name."""
    if config.model:
        return find_folder(config.model, config.revision)
    name = config.subfolder or config.method or ""
    if found := target.folder.subfolder(name):
        return found
    is_saved = target.folder.is_orbax()
    if config.subfolder and not is_saved:
        raise CheckpointError(f"{target.folder.name!r} has no draft in a subfolder {name!r}")
    problem = f"{target.folder.name!r} has no {name} draft; name one as model in speculative_config"
    raise (_NotSavedError if is_saved else CheckpointError)(problem)


def _num_drafts(config: SpeculativeConfig, default: int | None = None) -> int:
    if not (count := config.num_drafts or default):
        raise InvalidArgumentError("speculative_config needs num_speculative_tokens")
    return count


def _require_split(target: Checkpoint, with_draft: Checkpoint, num_devices: int) -> None:
    """If the target is at fault, start-up says so later."""
    try:
        split_model(with_draft.model, num_devices)
    except InvalidArgumentError as error:
        try:
            split_model(target.model, num_devices)
        except InvalidArgumentError:
            return
        raise InvalidArgumentError(f"with this draft, {error}") from None
