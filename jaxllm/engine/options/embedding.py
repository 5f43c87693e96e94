"""The keywords that say whether an engine embeds, and how it pools."""

from collections.abc import Mapping
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError

_POOLING_TYPES = ("LAST", "MEAN", "CLS")
# vLLM's keywords for what an engine does, and whether each of their values means embeddings.
PURPOSES: dict[str, dict[str, bool | None]] = {
    "runner": {"auto": None, "generate": False, "pooling": True},
    "convert": {"auto": None, "none": None, "embed": True},
    "task": {"auto": None, "generate": False, "embed": True, "embedding": True},
}


def read_pooler_config(given: Any) -> dict[str, Any]:
    """As fields of `Pooling`."""
    if not isinstance(given, Mapping | None):
        check.refuse("pooler_config", "a dict", given)
    overrides: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if value is None:
            continue
        if name in ("pooling_type", "seq_pooling_type"):
            overrides["kind"] = check.choice(name, value, _POOLING_TYPES)
        elif name in ("use_activation", "normalize"):
            overrides["normalizes"] = check.flag(name, value)
        elif name == "dimensions":
            overrides["dimensions"] = check.integer(name, value, 1)
        elif name == "task":
            check.choice("the task in pooler_config", value, ("embed",))
        else:
            raise InvalidArgumentError(f"{name!r} in pooler_config is not supported")
    return overrides
