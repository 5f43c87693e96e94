"""Starts what the keywords ask for: one engine in this process, or replicas."""

import os
from collections.abc import Mapping
from typing import Any

import jaxllm._local_engine as local
from jaxllm.engine.handle import EngineHandle
from jaxllm.engine.options import EngineOptions


def start_engine(
    model: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    warms_up: bool | None = False,
    in_background: bool = False,
) -> EngineHandle:
    """`_local_engine.start_engine` says what the last two arguments mean."""
    options = EngineOptions.from_keywords(keywords)
    if not options.has_replicas:
        return local.start_engine(model, options, warms_up, in_background)
    from jaxllm.replicas.start import start_replicas

    return start_replicas(model, options, warms_up, in_background)
