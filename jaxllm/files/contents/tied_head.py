"""Finds a head that is not the embedding, though the config ties them. Merging can leave one."""

from collections.abc import Iterable

import numpy as np

from jaxllm.files.naming import HEAD, without_wrapper
from jaxllm.files.tensors import StoredTensor, equal_on_host
from jaxllm.models.decoder import CausalLM

_SAMPLE_ROWS = 16


def names_head(stored_name: str) -> bool:
    return without_wrapper(stored_name).startswith(HEAD)


def has_own_head(model: CausalLM, stored: Iterable[StoredTensor], by_sample: bool) -> bool:
    """A head in another format differs too. With `by_sample`, only a few rows are compared."""
    by_name = {without_wrapper(x.name).removeprefix("model."): x for x in stored}
    head, embedding = (
        {name.removeprefix(prefix): x for name, x in by_name.items() if name.startswith(prefix)}
        for prefix in (HEAD, f"{model.model.embedding_name}.")
    )
    return bool(embedding) and not all(
        suffix in embedding and _are_equal(tensor, embedding[suffix], by_sample)
        for suffix, tensor in head.items()
    )


def _are_equal(first: StoredTensor, second: StoredTensor, by_sample: bool) -> bool:
    pair = first, second
    if first.shape != second.shape or not all(isinstance(x.dtype, np.dtype) for x in pair):
        return False
    if by_sample:
        rows = slice(_SAMPLE_ROWS)
        return np.array_equal(first.read(rows), second.read(rows), equal_nan=True)
    return equal_on_host(first, second)
