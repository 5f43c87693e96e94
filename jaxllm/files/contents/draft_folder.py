"""Opens a draft's files as a part of its target."""

from functools import partial

from jaxllm.errors import CheckpointError, DraftMismatchError
from jaxllm.files.checkpoint import Checkpoint, Draft
from jaxllm.files.contents.tokenizer_files import read_tokenizer
from jaxllm.files.export.saving import small_files, to_json
from jaxllm.files.folder import CONFIG_FILE, MODELOPT_FILE, ModelFolder
from jaxllm.files.naming import DraftNaming, Naming, without_wrapper
from jaxllm.files.opening import scheme_of, stored_tensors
from jaxllm.files.tensors import with_prefix
from jaxllm.models.drafts.choice import build_head
from jaxllm.models.drafts.head import Head
from jaxllm.models.drafts.small_model import SmallModel
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.text.tokenizer import Tokenizer

_SMALL_MODEL = "lm."  # its path within the proposer
_MAX_PADDING = 1024  # rows of an embedding that no token has


def open_native_head(target: Checkpoint, num_drafts: int, is_dummy: bool) -> Draft:
    """Many fine-tuned checkpoints declare the head but lack it. An update may still bring it."""
    head = build_head("mtp", target.model, target.config, None, num_drafts, None)
    naming = DraftNaming(f"{head.prefix}.", head.plain_name, {})
    tensors, stamps = target.list_stored() or ([], {})
    own = [x for x in tensors if without_wrapper(x.name).startswith(naming.prefix)]
    return Draft(head, naming, (own, stamps) if own else None, is_dummy, scheme=target.scheme)


def open_head(
    target: Checkpoint,
    method: str,
    folder: ModelFolder,
    config: HFConfig,
    num_drafts: int,
    is_dummy: bool,
) -> Draft:
    def build(names: list[str] | None) -> Head:
        try:
            return build_head(method, target.model, target.config, config, num_drafts, names)
        except CheckpointError as error:
            raise _mismatch(folder, target, str(error)) from None

    head, stored = build(None), None  # so that a bad config costs no download
    scheme, prefix = scheme_of(folder, config), f"{head.prefix}."
    # Dummy weights take the shapes of any files, so that an update from those fits.
    if not is_dummy or folder.has_weights():
        tensors, stamps = stored_tensors(folder)
        head, stored = build([x.name for x in tensors]), (with_prefix(prefix, tensors), stamps)
    files = folder.read_files([MODELOPT_FILE]) | {CONFIG_FILE: to_json(config.fields)}
    naming = DraftNaming(prefix, head.plain_name, {}, method)
    return Draft(head, naming, stored, is_dummy, files, scheme)


def open_small_model(
    target: Checkpoint,
    tokenizer: Tokenizer | None,
    folder: ModelFolder,
    num_drafts: int,
    is_dummy: bool,
) -> Draft:
    """`tokenizer` is the target's."""
    own = Checkpoint(
        folder,
        dtype=target.dtype,
        revision=None,
        hf_overrides=None,
        load_format="dummy" if is_dummy else "auto",
        device=target.device,
    )
    if not own.has_head:
        raise _mismatch(folder, target, "it has no lm_head")
    _require_same_tokens(target, tokenizer, own)
    proposer = SmallModel(num_drafts, own.model)
    naming = DraftNaming(
        f"{proposer.prefix}.",
        partial(_name_in_small_model, own.naming),
        {_SMALL_MODEL + a: _SMALL_MODEL + b for a, b in own.naming.tied.items()},
        "draft_model",
        _SMALL_MODEL,
    )
    found = own.list_stored()
    stored = found and (with_prefix(naming.prefix, found[0]), found[1])
    files = small_files(own, folder, skips_unreadable=True)
    constants = {naming.prefix + _SMALL_MODEL + k: x for k, x in own.naming.constants.items()}
    return Draft(proposer, naming, stored, is_dummy, files, constants=constants)


def _name_in_small_model(naming: Naming, name: str) -> str | None:
    own = naming.plain_name(name.removeprefix(_SMALL_MODEL))
    return own and _SMALL_MODEL + own


def _require_same_tokens(
    target: Checkpoint, tokenizer: Tokenizer | None, draft: Checkpoint
) -> None:
    """Later releases of a model add special tokens, and give names to reserved ones."""
    sizes, problem = (draft.model.vocab_size, target.model.vocab_size), None
    if tokenizer and (own := _tokenizer_of(draft.folder)):
        special = own.special_ids & tokenizer.special_ids
        for id_ in range(min(sizes)):
            texts = own.token_text(id_), tokenizer.token_text(id_)
            if all(texts) and texts[0] != texts[1] and id_ not in special:
                problem = f"its tokenizer has {texts[0]!r} as token {id_}, and not {texts[1]!r}"
                break
    elif max(sizes) - min(sizes) > _MAX_PADDING:
        problem = f"its vocab_size is {sizes[0]}, and the target's is {sizes[1]}"
    if problem:
        raise _mismatch(draft.folder, target, problem)


def _mismatch(draft: ModelFolder, target: Checkpoint, problem: str) -> DraftMismatchError:
    return DraftMismatchError(
        f"the draft {draft.name!r} does not suit {target.folder.name!r}: {problem}"
    )


def _tokenizer_of(folder: ModelFolder) -> Tokenizer | None:
    """A draft needs none, so one that cannot be read is no error."""
    try:
        return read_tokenizer(folder)
    except CheckpointError:
        return None
