"""gpt-oss: windowed and global layers in turn, attention sinks, and experts with biases."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, value_of
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear
from jaxllm.layers.routing import softmax_route
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, SLIDING

_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


@dataclass(frozen=True)
class ClippedSwiGLU:
    alpha: float
    limit: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.minimum(up, self.limit)
        return gate * lax.logistic(self.alpha * gate) * (jnp.maximum(up, -self.limit) + 1)


class ExpertBlock(nnx.Module):
    takes_deferred = True

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        alpha, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
        experts = readers.read_experts(
            config,
            width_name="intermediate_size",
            activation=ClippedSwiGLU(alpha, limit),
            bias=True,
            input_first=True,
            interleaved=True,
        )
        self.router = Linear(
            experts.hidden_size, experts.num_experts, dtype, bias=True, out_dtype=jnp.float32
        )
        self.experts = Experts(experts, dtype)

    def __call__(self, x: Input, batch: AnyBatch) -> jax.Array:
        logits, num_choices = self.router(x), self.experts.config.num_choices
        route = softmax_route(logits, num_choices, batch)
        return self.experts(value_of(x), route, batch)


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(**_DEFAULTS)
    full = readers.read_attention(config, sinks=True)
    attention = {FULL: full, SLIDING: replace(full, window=readers.read_window(config))}
    kinds = readers.read_layer_types(config, attention, readers.full_every(2, SLIDING))
    by_layer = [attention[kind] for kind in kinds]
    return llama.assemble(config, by_layer, dtype, lambda _: ExpertBlock(config, dtype))


FAMILY = Family(
    build, ("gpt_oss",), ("GptOssForCausalLM",), parsers=Parsers("openai_gptoss", "openai")
)
