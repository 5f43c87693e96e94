"""Checks a tower's tensors apart from the language model's, which must load either way."""

from collections.abc import Iterable

import numpy as np

from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import StoredTensor, array_tensor, is_float, some_of
from jaxllm.media.processor import Modality


def misfit(naming: Naming, modality: Modality, stored: list[StoredTensor]) -> str | None:
    """Why a checkpoint's tensors cannot fill the tower, if they cannot."""
    own = [x for x in stored if _modality_of(x, naming) == modality]
    if coded := [x.name for x in own if not is_float(x)]:
        return f"only an unquantized tower can run, and {some_of(coded)} are not plain floats"
    try:
        source = TensorSource(own, naming, {})
    except CheckpointError as error:
        return str(error)
    return lack(naming, modality, source.tensors)


def lack(naming: Naming, modality: Modality, stored_names: Iterable[str]) -> str | None:
    given = map(naming.plain_name, stored_names)
    missing = set(naming.towers[modality]).difference(given, naming.gains)
    return f"the checkpoint lacks {some_of(missing)}" if missing else None


def without_misfits(naming: Naming, stored: list[StoredTensor]) -> list[StoredTensor]:
    """A tower may have been chosen by an index, which has neither shapes nor dtypes."""
    for modality in naming.towers:
        if reason := misfit(naming, modality, stored):
            logger.warning("the %s tower is not loaded: %s", modality, reason)
            stored = [x for x in stored if _modality_of(x, naming) != modality]
    return with_gains(naming, stored)


def with_gains(naming: Naming, stored: list[StoredTensor]) -> list[StoredTensor]:
    """Adds the gains that are left out of a tower which is otherwise whole."""
    given = {naming.plain_name(x.name) for x in stored} if naming.gains else set()
    lacking = (set(names) - given for names in naming.towers.values())
    names = sorted(name for own in lacking if own <= naming.gains for name in own)
    ones = (np.ones(naming.shapes[name].shape, naming.dtype) for name in names)
    return [*stored, *(array_tensor(*x, "the config") for x in zip(names, ones, strict=True))]


def _modality_of(tensor: StoredTensor, naming: Naming) -> Modality | None:
    return naming.modality_of(naming.plain_name(tensor.name))
