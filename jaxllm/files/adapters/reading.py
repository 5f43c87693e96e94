"""Reads an adapter from wherever a caller has it."""

from typing import Any

from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.naming import Naming


def read_adapter(source: Any, naming: Naming, max_rank: int | None = None) -> Adapter:
    """Checks it against the model that `naming` describes. Call it on the caller's thread.

    `source` is a PEFT folder or hub id, a PEFT model, an NNX module or state, or a pair of tensors
    and their config. An `Adapter` is checked and returned.
    """
    raise NotImplementedError
