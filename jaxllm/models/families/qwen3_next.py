"""Qwen3-Next: Qwen3.5 with experts, whose DeltaNet stores its projections by key head."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.deferred import Input
from jaxllm.layers.deltanet import GatedDeltaNet
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import qwen3_5, qwen3_moe
from jaxllm.models.hf_config.config import HFConfig


class GroupedDeltaNet(GatedDeltaNet):
    def input_sizes(self) -> dict[str, int]:
        qkv, z, b, a = super().input_sizes().values()
        return {"in_proj_qkvz": qkv + z, "in_proj_ba": b + a}

    def project_inputs(self, x: Input) -> list[jax.Array]:
        config, (qkvz, ba) = self.config, self.project(x)
        q, k, v, z = self._ungroup(qkvz, config.key_size, config.key_size, config.value_size)
        return [jnp.concatenate([q, k, v], axis=-1), z, *self._ungroup(ba, config.num_heads)]

    def _ungroup(self, x: jax.Array, *sizes: int) -> list[jax.Array]:
        """`sizes` are those of all parts but the last."""
        num_groups, rows = self.config.num_groups, x.shape[:-1]
        ends = [end // num_groups for end in itertools.accumulate(sizes)]
        parts = jnp.split(x.reshape(*rows, num_groups, -1), ends, axis=-1)
        return [part.reshape(*rows, -1) for part in parts]


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        num_key_value_heads=2, linear_num_key_heads=16, norm_topk_prob=True
    )
    feed_forward = partial(qwen3_moe.read_feed_forward, config, dtype, has_shared=True)
    return qwen3_5.assemble(config, dtype, feed_forward, GroupedDeltaNet)


FAMILY = Family(
    build,
    ("qwen3_next",),
    ("Qwen3NextForCausalLM",),
    skipped=("mtp.",),
    parsers=Parsers("qwen3", "hermes"),
)
