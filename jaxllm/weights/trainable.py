"""Loads a model as a Flax module with its weights in it, for a trainer."""

import os
from collections.abc import Mapping
from typing import Any

from jaxllm.errors import CheckpointError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.decoder import CausalLM
from jaxllm.runtime.compile_cache import replace_damaged_entries
from jaxllm.runtime.devices import DefaultDevice
from jaxllm.runtime.forks import refuse_forked_process
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.loader import WeightLoader


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    revision: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    load_format: str = "auto",
    seed: int = 0,
    use_tqdm_on_load: bool = True,
) -> CausalLM:
    """Loads a hub id, folder or GGUF file as a Flax NNX module: `model(token_ids)` gives logits.

    They are float32, and differentiable. Parameters have transformers' names and shapes, as in
    `model.model.layers[0].self_attn.q_proj.weight`. The keywords are those of `LLM`. A quantized
    module has its checkpoint's tensors instead, and its codes cannot be trained.
    """
    refuse_forked_process()
    replace_damaged_entries()
    checkpoint = Checkpoint(
        path, dtype=dtype, revision=revision, hf_overrides=hf_overrides, load_format=load_format
    )
    if not checkpoint.has_head:
        raise CheckpointError(f"{checkpoint.folder.name!r} has no lm_head, so it gives no logits")
    layout = WeightLayout(checkpoint.model, backend=None)
    loader = WeightLoader(layout, checkpoint.naming, DefaultDevice(), splits={})
    weights: list[Any] = [None] * len(layout.shapes)
    with default_jax_settings():
        loader.write(weights, checkpoint.open_tensors(seed).tensors, use_tqdm_on_load)
    loader.devices.forget_programs()
    return layout.bind(weights)
