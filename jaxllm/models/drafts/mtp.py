"""The multi-token prediction (MTP) heads in checkpoints of Qwen3.5, Qwen3-Next and Nemotron-H.

Each is one more block of its family, between the target's own embedding and head.
"""

import re
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.state import StateTree
from jaxllm.models import find_family
from jaxllm.models.decoder import CausalLM, Family
from jaxllm.models.drafts.head import ChainedHead, Scores
from jaxllm.models.families import nemotron_h, qwen3_5, qwen3_next
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.readers import FULL

# The field that counts a family's heads, and its default. Qwen3-Next declares its head nowhere.
_COUNTS = {
    qwen3_5.DENSE: ("mtp_num_hidden_layers", 0),
    qwen3_5.MOE: ("mtp_num_hidden_layers", 0),
    qwen3_next.FAMILY: ("num_nextn_predict_layers", 1),
    nemotron_h.FAMILY: ("num_nextn_predict_layers", 0),
}


class _Mtp(ChainedHead):
    prefix, uses_target_head = "mtp", True

    def __init__(self, num_drafts: int, target: CausalLM, layers: list[Any]) -> None:
        """Only the first layer has state."""
        super().__init__(num_drafts)
        self.feature_size, self.layers = target.hidden_size, nnx.List(layers)

    def state_spec(self) -> StateTree:
        return self.layers[0].state_spec()

    def features(self, target: CausalLM, residuals: list[Array]) -> Array:
        return target.model.last_norm(residuals[-1])

    def advance(
        self, target: CausalLM, features: Array, state: StateTree, batch: Batch
    ) -> tuple[Scores, Array, StateTree]:
        x = self._join(target.model.embedding(batch.token_ids), features)
        for layer in self.layers:
            x, state = layer(x, state, batch)
        x = self._finish(x)
        return (target.head(x), None), x, state

    def _join(self, embedded: Array, features: Array) -> Array:
        raise NotImplementedError

    def _finish(self, x: Array) -> Array:
        raise NotImplementedError


class QwenMtp(_Mtp):
    def __init__(self, num_drafts: int, target: CausalLM, config: HFConfig, family: Family) -> None:
        if config.flag("mtp_use_dedicated_embeddings"):
            raise InvalidArgumentError("mtp_use_dedicated_embeddings is not supported")
        one_layer = config.with_fields(num_hidden_layers=1, layer_types=[FULL])
        super().__init__(num_drafts, target, [*family.build(one_layer, target.dtype).model.layers])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = _norm(target), _norm(target)
        self.fc, self.norm = _projection(target), _norm(target)

    def store(self, target: CausalLM, features: Array, state: StateTree, batch: Batch) -> StateTree:
        x, layer = self._join(target.model.embedding(batch.token_ids), features), self.layers[0]
        return layer.self_attn.store(layer.input_layernorm.deferred(x), state, batch)

    def _join(self, embedded: Array, features: Array) -> Array:
        normed = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(features)]
        return self.fc(jnp.concatenate(normed, axis=-1))

    def _finish(self, x: Array) -> Array:
        return self.norm(x)


class NemotronMtp(_Mtp):
    """Checkpoints keep the head's own tensors in its first and last layer."""

    def __init__(self, num_drafts: int, target: CausalLM, config: HFConfig) -> None:
        names = "mtp_hybrid_override_pattern", "mtp_layers_block_type"
        config = config.with_defaults(mtp_hybrid_override_pattern="*E")
        pattern = "".join(nemotron_h.read_pattern(config, *names, config.get(names[1])))
        if not re.fullmatch(r"\*[E-]*", pattern):
            check.refuse(" or ".join(names), "one attention layer, then experts or MLPs", pattern)
        own = config.with_fields(
            hybrid_override_pattern=pattern, layers_block_type=None, layer_types=None
        )
        super().__init__(num_drafts, target, [*nemotron_h.build(own, target.dtype).model.layers])
        first, last = self.layers[0], self.layers[-1]
        first.enorm, first.hnorm, first.eh_proj = _norm(target), _norm(target), _projection(target)
        last.final_layernorm = _norm(target)

    def store(self, target: CausalLM, features: Array, state: StateTree, batch: Batch) -> StateTree:
        x, layer = self._join(target.model.embedding(batch.token_ids), features), self.layers[0]
        return layer.mixer.store(layer.norm.deferred(x), state, batch)

    def _join(self, embedded: Array, features: Array) -> Array:
        first = self.layers[0]
        return first.eh_proj(jnp.concatenate([first.enorm(embedded), first.hnorm(features)], -1))

    def _finish(self, x: Array) -> Array:
        return self.layers[-1].final_layernorm(x)


def count_heads(target_config: HFConfig) -> int:
    if (family := find_family(target_config)) not in _COUNTS:
        return 0
    name, default = _COUNTS[family]
    return check.integer(name, whole(target_config.language_model().get(name, default)), 0)


def build(num_drafts: int, target: CausalLM, target_config: HFConfig) -> ChainedHead:
    family, config = find_family(target_config), target_config.language_model()
    if family not in _COUNTS:
        raise InvalidArgumentError(
            f"the model_type {family.model_types[0]} has no MTP head of its own, as "
            f"{', '.join(x.model_types[0] for x in _COUNTS)} may. For Gemma 4, give its assistant "
            "as the model in speculative_config"
        )
    if (count := count_heads(target_config)) != 1:
        check.refuse(_COUNTS[family][0], "1 for the method mtp", count)
    if family == nemotron_h.FAMILY:
        return NemotronMtp(num_drafts, target, config)
    return QwenMtp(num_drafts, target, config, family)


def _norm(target: CausalLM) -> RMSNorm:
    return RMSNorm(target.hidden_size, target.model.last_norm.config, target.dtype)


def _projection(target: CausalLM) -> Linear:
    return Linear(2 * target.hidden_size, target.hidden_size, target.dtype)
