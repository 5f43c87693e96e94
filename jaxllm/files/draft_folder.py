"""Finds a draft's files, and opens them as a part of its target."""

from functools import partial

from jaxllm.errors import CheckpointError, DraftMismatchError
from jaxllm.files.checkpoint import Checkpoint, Draft
from jaxllm.files.folder import CONFIG_FILE, ModelFolder
from jaxllm.files.naming import DraftNaming, Naming
from jaxllm.files.saving import small_files
from jaxllm.files.tokenizer_files import read_tokenizer
from jaxllm.models.drafts.small_model import SmallModel
from jaxllm.text.tokenizer import Tokenizer

_SMALL_MODEL = "lm."  # its path within the proposer
_MAX_PADDING = 1024  # rows of an embedding that no token has


def open_small_model(
    target: Checkpoint,
    tokenizer: Tokenizer | None,
    folder: ModelFolder,
    num_drafts: int,
    load_format: str,
    seed: int,
) -> Draft:
    """`tokenizer` is the target's."""
    own = Checkpoint(
        folder,
        dtype=target.dtype,
        revision=None,
        hf_overrides=None,
        load_format=load_format,
        device=target.device,
    )
    if not own.has_head:
        raise DraftMismatchError(f"the draft {folder.name!r} has no lm_head")
    _require_same_tokens(target, tokenizer, own)
    source, proposer = own.open_tensors(seed), SmallModel(num_drafts, own.model)
    files = small_files(own, folder, skips_unreadable=True)
    naming = DraftNaming(
        f"{proposer.prefix}.",
        partial(_name_in_small_model, own.naming),
        {_SMALL_MODEL + a: _SMALL_MODEL + b for a, b in own.naming.tied.items()},
        "draft_model",
        files[CONFIG_FILE],
        _SMALL_MODEL,
    )
    constants = {naming.prefix + _SMALL_MODEL + k: x for k, x in own.naming.constants.items()}
    return Draft(proposer, naming, constants, ([*source.tensors.values()], source.stamps), files)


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
        raise DraftMismatchError(
            f"the draft {draft.folder.name!r} does not suit {target.folder.name!r}: {problem}"
        )


def _tokenizer_of(folder: ModelFolder) -> Tokenizer | None:
    """A draft needs none, so one that cannot be read is no error."""
    try:
        return read_tokenizer(folder)
    except CheckpointError:
        return None
