"""Makes the proposer that `speculative_config` asks for, and gives it to the model."""

from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.speculative_config import MAX_DRAFTS, METHODS, DraftRules, SpeculativeConfig
from jaxllm.errors import CheckpointError, DraftMismatchError, InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint, Draft
from jaxllm.files.contents.draft_folder import open_head, open_native_head, open_small_model
from jaxllm.files.folder import ModelFolder
from jaxllm.files.opening import find_folder, read_config
from jaxllm.models.drafts.choice import default_num_drafts, has_native_head, method_of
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
    is_dummy = (config.load_format or options.load_format) == "dummy"
    if not (folder := _find_draft(target, config)):
        default = default_num_drafts("mtp", target.config, None)
        return open_native_head(target, _num_drafts(config, default), is_dummy)
    folder.is_orbax()  # a newer format is refused before its config is misread
    own = read_config(folder, required=True)
    method = method_of(own)
    if config.method not in (None, method):
        raise InvalidArgumentError(
            f"the method in speculative_config is {config.method}, but {folder.name!r} is a draft "
            f"for {method}"
        )
    if method == "draft_model":
        return open_small_model(target, tokenizer, folder, _num_drafts(config), is_dummy)
    num_drafts = _num_drafts(config, default_num_drafts(method, target.config, own))
    return open_head(target, method, folder, own, num_drafts, is_dummy)


def _find_draft(target: Checkpoint, config: SpeculativeConfig) -> ModelFolder | None:
    """None stands for the target's own head. A saved draft's subfolder has its method's name."""
    folder, is_saved = target.folder, target.folder.is_orbax()
    if config.model and not (config.method == "mtp" and config.model == folder.name):
        return find_folder(config.model, config.revision)
    names = [config.subfolder] if config.subfolder else []
    if is_saved or not config.subfolder:
        names += [config.method] if config.method else METHODS
    if found := next(filter(None, map(folder.subfolder, names)), None):
        return found
    if config.method == "mtp" and not config.subfolder and has_native_head(target.config):
        return None
    error = _NotSavedError if is_saved else CheckpointError
    if config.subfolder:
        raise error(f"{folder.name!r} has no draft in a subfolder {config.subfolder!r}")
    what = "declares no MTP head" if config.method == "mtp" else f"has no {config.method} draft"
    raise error(f"{folder.name!r} {what}; name a draft as the model in speculative_config")


def _num_drafts(config: SpeculativeConfig, default: int | None = None) -> int:
    if not (count := config.num_drafts or default):
        raise InvalidArgumentError("speculative_config needs num_speculative_tokens")
    return min(count, MAX_DRAFTS)


def _require_split(target: Checkpoint, with_draft: Checkpoint, num_devices: int) -> None:
    """Refuses a draft that cannot be split. If the target cannot be, start-up says so later."""
    try:
        split_model(with_draft.model, num_devices)
    except InvalidArgumentError as error:
        try:
            split_model(target.model, num_devices)
        except InvalidArgumentError:
            return
        raise InvalidArgumentError(f"with this draft, {error}") from None
