"""Gemma 4's assistant: a few narrow layers that attend to the target's keys and values."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import AttentionConfig
from jaxllm.layers.embedding import Embedding
from jaxllm.layers.linear import Linear, declare, precision_for
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.proposer import Cursor
from jaxllm.layers.splitting import Splitter, gather_columns
from jaxllm.layers.state import StateTree
from jaxllm.models import find_family
from jaxllm.models.decoder import CausalLM, layer_runner
from jaxllm.models.drafts.head import Head, Scores, require_equal
from jaxllm.models.families import gemma3, gemma4
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class _WholeEmbedding(Embedding):
    def shard(self, splitter: Splitter) -> None:
        """Every device keeps it, because split rows would have to be summed over the devices."""


class _Clusters(nnx.Module):
    """Narrows the vocabulary to the tokens of its best few clusters."""

    def __init__(self, config: HFConfig, size: int, vocab_size: int, dtype: DTypeLike) -> None:
        count = config.size("num_centroids", 2048)
        if vocab_size % count:
            check.refuse("num_centroids", f"a divisor of vocab_size, which is {vocab_size}", count)
        self.num_best = config.size("centroid_intermediate_top_k", 32, limit=count)
        self.centroids = Linear(size, count, dtype)
        self.token_ordering = declare((vocab_size,), jnp.int32)

    def __call__(self, x: Array) -> Array:
        """`[sequence, candidate]` token ids."""
        _, best = lax.top_k(self.centroids(x, jnp.float32), self.num_best)
        ordering = jnp.asarray(self.token_ordering[...])
        ids = ordering.reshape(self.centroids.out_size, -1)[best].reshape(len(x), -1)
        return jnp.clip(ids, 0, len(ordering) - 1)


class _Model(nnx.Module):
    def __init__(
        self, config: HFConfig, attention: list[AttentionConfig], table: Embedding
    ) -> None:
        norm = readers.read_norm(config)
        self.embed_tokens = table  # only ever the head
        self.layers = nnx.List([gemma4.Layer(config, x, norm, table.dtype) for x in attention])
        self.norm = RMSNorm(table.in_size, norm, table.dtype)


class GemmaAssistant(Head):
    def __init__(
        self, num_drafts: int, target: CausalLM, target_config: HFConfig, config: HFConfig
    ) -> None:
        super().__init__(num_drafts)
        if not isinstance(target.model, gemma4.Model):
            name = find_family(target_config).model_types[0]
            raise InvalidArgumentError(
                f"model_type is {config.get('model_type')}, which drafts only for Gemma 4, but "
                f"the target's is {name}"
            )
        text, attention = _read_layers(config, target)
        size, width, dtype = text.size("hidden_size"), target.hidden_size, target.dtype
        backbone = config.size("backbone_hidden_size")
        require_equal("backbone_hidden_size", backbone, "hidden_size", width)
        require_equal("vocab_size", text.size("vocab_size"), "vocab_size", target.vocab_size)
        self.feature_size = width
        self.donors = tuple(_find_donor(own, target) for own in attention)
        is_ordered = config.flag("use_ordered_embeddings")
        table = (_WholeEmbedding if is_ordered else Embedding)(target.vocab_size, size, dtype)
        self.model = _Model(text, attention, table)
        self.pre_projection = Linear(2 * width, size, dtype)
        self.post_projection = Linear(size, width, dtype)
        self.masked_embedding = (
            _Clusters(config, size, target.vocab_size, dtype) if is_ordered else None
        )

    def plain_name(self, stored_name: str) -> str | None:
        name = super().plain_name(stored_name)
        return None if name and name.startswith("lm_head.") else name  # a copy of embed_tokens

    def features(self, target: CausalLM, residuals: list[Array]) -> Array:
        return target.model.last_norm(residuals[-1])

    def propose(self, target: Any, state: StateTree, cursor: Cursor) -> tuple[Array, StateTree]:
        # Every pass stands at the last token, whose own keys and values do not exist yet.
        positions = cursor.last_tokens.rope_positions
        run = layer_runner(replace(cursor.batch(cursor.token_ids, -1), rope_positions=positions))
        lent = [target.model.layers[i].self_attn.lend(cursor.target_state[i]) for i in self.donors]
        tokens, features = [cursor.token_ids], cursor.features
        for index in range(self.num_drafts):
            embedded = target.model.embedding(tokens[-1])
            x = self.pre_projection(jnp.concatenate([embedded, features], axis=-1))
            for layer, cache in zip(self.model.layers, lent, strict=True):
                x = layer.finish(run(layer, x, cache)[0], None)
            x = self.model.norm(x)
            (logits, ids), features = self._scores(x), self.post_projection(x)
            tokens.append(cursor.choose(logits, index, ids))
        return jnp.stack(tokens[1:], axis=1), state

    def _scores(self, x: Array) -> Scores:
        table = self.model.embed_tokens
        if self.masked_embedding is None:
            logits = table.attend(x, jnp.float32)
            logits = gather_columns(logits) if table.is_split else logits
            return logits[:, : table.vocab_size], None
        ids, exact = self.masked_embedding(x), precision_for(x)
        rows = table(ids)
        logits = jnp.einsum(
            "sd,scd->sc", x, rows, precision=exact, preferred_element_type="float32"
        )
        return logits, ids


def _read_layers(config: HFConfig, target: CausalLM) -> tuple[HFConfig, list[AttentionConfig]]:
    if not config.flag("tie_word_embeddings", True):
        check.refuse("tie_word_embeddings", "true", False)
    text = config.section("text_config")
    for name in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if text.get(name):
            check.refuse(name, "0 or false in an assistant", text.get(name))
    count = readers.read_num_layers(text)
    if (num_shared := text.get("num_kv_shared_layers") or count) != count:
        check.refuse("num_kv_shared_layers", f"num_hidden_layers, which is {count}", num_shared)
    gemma3.require_supported(text)
    if config.get("model_type") == "gemma4_unified_assistant":
        text = text.with_defaults(sliding_window=1024)
    # The target's length decides whether a window covers every position.
    fields = {"max_position_embeddings": target.max_length, "hidden_size_per_layer_input": 0}
    return gemma4.read_layers(text.with_fields(**fields, num_kv_shared_layers=count))


def _find_donor(own: AttentionConfig, target: Any) -> int:
    """The target's last layer of the same type that stores keys and values."""
    configs = [layer.self_attn.config for layer in target.model.layers]
    owners = {i: x for i, x in enumerate(configs) if not x.borrows_kv}
    if not (alike := [i for i, x in owners.items() if x.window == own.window]):
        window = max(x.window.size for x in configs)
        require_equal("sliding_window", own.window.size, "sliding_window", window or None)
    # Where the window covers every position, only their sizes tell the two types apart.
    index = max(alike, key=lambda i: (owners[i].head_dim == own.head_dim, i))
    names = ("head_dim", "num_key_value_heads")
    if not own.window:
        names = ("global_head_dim", "num_global_key_value_heads")
    require_equal(names[0], own.head_dim, names[0], owners[index].head_dim)
    require_equal(names[1], own.num_kv_heads, names[1], owners[index].num_kv_heads)
    return index
