"""What EAGLE-3 and DFlash share: a folder of their own, and a vocabulary that may be smaller."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import AttentionConfig
from jaxllm.layers.deferred import Input
from jaxllm.layers.embedding import Embedding
from jaxllm.layers.linear import Linear, declare
from jaxllm.layers.splitting import Splitter, gather_columns
from jaxllm.models.decoder import CausalLM
from jaxllm.models.drafts.head import Head, Scores, require_equal
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.rope import MAX_LENGTH, read_rope
from pallas_kernels.window import NO_WINDOW, Window

_ONLY_FOR_TRAINING = ("t2d", "verifier_norm.", "verifier_lm_head.")
_FIXED_FIELDS = {"use_aux_hidden_state": True, "is_neox_style": True, "logit_scale": 1}


class SeparateHead(Head):
    """It borrows the target's embedding and head, unless its files have their own."""

    def __init__(
        self,
        num_drafts: int,
        target: CausalLM,
        config: HFConfig,
        stored_names: Collection[str] | None,
    ) -> None:
        super().__init__(num_drafts)
        require_fixed(config, _FIXED_FIELDS)
        size, vocab_size, dtype = config.size("hidden_size"), target.vocab_size, target.dtype
        name = "target_hidden_size" if config.get("target_hidden_size") else "hidden_size"
        require_equal(name, config.size(name), "hidden_size", target.hidden_size)
        require_equal("vocab_size", config.size("vocab_size"), "vocab_size", vocab_size)
        self.num_tokens = config.size("draft_vocab_size", vocab_size, limit=vocab_size)
        self.feature_size, self.is_split = size, False
        stored = {x.removeprefix(f"{self.prefix}.").partition(".")[0] for x in stored_names or ()}
        is_narrow, is_reduced = size != target.hidden_size, self.num_tokens < vocab_size
        has_embedding = is_narrow or "embed_tokens" in stored
        self.uses_target_head = not (is_narrow or is_reduced or "lm_head" in stored)
        self.embed_tokens = Embedding(vocab_size, size, dtype) if has_embedding else None
        self.lm_head = None if self.uses_target_head else Linear(size, self.num_tokens, dtype)
        # What must be added to each column's index to give its token id.
        self.d2t = declare((self.num_tokens,), jnp.int32) if is_reduced else None

    def plain_name(self, stored_name: str) -> str | None:
        name = super().plain_name(stored_name)
        if not name or name.startswith(_ONLY_FOR_TRAINING) or (name == "d2t" and self.d2t is None):
            return None
        return "layers.0" + name.removeprefix("midlayer") if name.startswith("midlayer.") else name

    def shard(self, splitter: Splitter) -> None:
        if self.lm_head is not None:
            self.lm_head.keep_vocabulary(splitter)
            self.is_split = True

    def embed(self, target: CausalLM, token_ids: Array, keeps_scale: bool = False) -> Array:
        """Most heads are trained on the target's table, without the scale that Gemma gives it."""
        table = target.model.embedding if self.embed_tokens is None else self.embed_tokens
        rows = table(token_ids)
        return rows if keeps_scale or table.scale == 1 else rows / table.scale

    def scores(self, target: CausalLM, normed: Input) -> Scores:
        if self.lm_head is None:
            return target.head(normed), None
        logits = self.lm_head(normed, jnp.float32)
        logits = gather_columns(logits)[:, : self.num_tokens] if self.is_split else logits
        if self.d2t is None:
            return logits, None
        ids = jnp.arange(self.num_tokens) + self.d2t[...]
        return logits, jnp.clip(ids, 0, target.vocab_size - 1)


def is_speculators(config: HFConfig) -> bool:
    """Whether it is in the format of the speculators package."""
    return config.get("speculators_model_type") is not None


def flattened(config: HFConfig) -> HFConfig:
    """speculators nests the fields of the layers, which other formats have at the top."""
    if not is_speculators(config):
        return config
    return HFConfig(config.fields | config.section("transformer_layer_config").fields)


def require_fixed(config: HFConfig, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if config.get(name, value) != value:
            raise InvalidArgumentError(f"{name} of {config.get(name)!r:.80} is not supported")


def read_attention(config: HFConfig, has_head_norms: bool, **features: Any) -> AttentionConfig:
    if has_head_norms:  # as in Qwen3
        config, features["qk_norm"] = config.with_defaults(head_dim=128), readers.read_norm(config)
    return readers.read_attention(config, partial(read_rope, may_be_partial=True), **features)


def read_window(config: HFConfig, target: CausalLM, name: str = "sliding_window") -> Window:
    size = config.size(name, limit=MAX_LENGTH)
    return Window(size) if size < target.max_length else NO_WINDOW


def read_residual_ids(
    config: HFConfig, name: str, target: CausalLM, counts_outputs: bool
) -> tuple[int, ...]:
    """Indices of the target's residuals, of which the first is the input of layer 0."""
    ids, count = config.get(name), len(target.model.layers)
    if not isinstance(ids, list) or not ids:
        check.refuse(name, "a list of layers", ids)
    label = f"for a target of {count} layers, each of {name}"
    last = count - counts_outputs
    return tuple(check.integer(label, whole(x), 0, last) + counts_outputs for x in ids)
