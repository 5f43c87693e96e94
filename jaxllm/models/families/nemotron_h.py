"""Nemotron-H and Nemotron-3: each layer is one of Mamba-2, attention, an MLP or experts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.activations import squared_relu
from jaxllm.layers.attention import Attention
from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, value_of
from jaxllm.layers.experts import Experts, ExpertsConfig
from jaxllm.layers.linear import Linear, declare
from jaxllm.layers.mamba2 import Mamba2
from jaxllm.layers.mlp import UngatedMLP
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.recurrent import RecurrentConfig
from jaxllm.layers.routing import Route, top_route
from jaxllm.layers.splitting import add_onto
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM, Decoder, Family, Parsers
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import parakeet, radio
from pallas_kernels.rounding import fence
from pallas_kernels.row_sums import row_sum
from pallas_kernels.top_k import TopKInputs, top_k

_SYMBOLS = {readers.LINEAR: "M", "mamba": "M", readers.FULL: "*", "attention": "*"}
_SYMBOLS |= {"moe": "E", "mlp": "-"}
_DEFAULTS = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128}
_DEFAULTS |= {"n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64}
_OLD_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
_MAX_FLOAT32 = 3.4e38
_INFINITIES = (None, "Infinity", "inf", {"__float__": "Infinity"})  # JSON has none of its own


class Router(Linear):
    def __init__(self, config: HFConfig, experts: ExpertsConfig, dtype: DTypeLike) -> None:
        super().__init__(experts.hidden_size, experts.num_experts, dtype, out_dtype=jnp.float32)
        self.e_score_correction_bias = declare((experts.num_experts,), jnp.float32)
        self.num_choices = experts.num_choices
        self.renormalize = config.flag("norm_topk_prob", True)
        self.scale = config.positive("routed_scaling_factor", 1)
        self.num_groups, self.num_best = config.size("n_group", 1), config.size("topk_group", 1)
        size, rest = divmod(experts.num_experts, self.num_groups)
        if self.num_best < self.num_groups and (
            rest or size < 2 or self.num_best * size < self.num_choices
        ):
            expected = "a count of equal groups, of which topk_group have enough experts"
            check.refuse("n_group", expected, self.num_groups)

    def route(self, logits: jax.Array, batch: AnyBatch) -> Route:
        backend = batch.backend
        scores = fence(jax.nn.sigmoid(logits), backend)
        corrected = scores + self.e_score_correction_bias[...]
        if self.num_best < self.num_groups:
            corrected = self._in_best_groups(corrected)
        experts, weights = top_route(scores, self.num_choices, batch, corrected)
        if self.renormalize:
            total = row_sum(weights) if backend.invariant else weights.sum(-1, keepdims=True)
            weights = fence(weights / (total + 1e-20), backend)
        return Route(experts, weights * self.scale)

    def _in_best_groups(self, scores: jax.Array) -> jax.Array:
        """A group is as good as its two best experts together."""
        grouped = scores.reshape(*scores.shape[:-1], self.num_groups, -1)
        merits = top_k(TopKInputs(grouped, 2), self.backend)[1].sum(axis=-1)
        best = top_k(TopKInputs(merits, self.num_best), self.backend)[0]
        is_best = (best[..., None] == jnp.arange(self.num_groups)).any(axis=-2)
        return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)


class ExpertBlock(nnx.Module):
    takes_deferred = True

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        if config.get("moe_latent_size"):
            raise InvalidArgumentError("moe_latent_size is not supported")
        experts = readers.read_experts(
            config, "n_routed_experts", activation=squared_relu, gated=False
        )
        self.gate, self.experts = Router(config, experts, dtype), Experts(experts, dtype)
        self.shared_experts = _mlp(config, dtype, "moe_shared_expert_intermediate_size")

    def __call__(self, x: Input, batch: AnyBatch) -> jax.Array:
        # An adapter may have wrapped it.
        router = next(m for _, m in nnx.iter_modules(self.gate) if isinstance(m, Router))
        route, x = router.route(self.gate(x), batch), value_of(x)
        return self.experts(x, route, batch) + self.shared_experts(x)


class Layer(nnx.Module):
    def __init__(self, norm: RMSNorm, mixer: Any) -> None:
        self.norm, self.mixer, self.has_state = norm, mixer, hasattr(mixer, "state_spec")

    def state_spec(self) -> StateTree:
        return self.mixer.state_spec() if self.has_state else None

    def __call__(
        self, x: jax.Array, state: StateTree, batch: AnyBatch
    ) -> tuple[jax.Array, StateTree]:
        normed = self.norm.before(self.mixer, x)
        if self.has_state:
            mixed, state = self.mixer(normed, state, batch)
        else:
            mixed = self.mixer(normed, batch)
        return add_onto(x, mixed, batch), state


class Backbone(Decoder):
    embedding_name, norm_name = "embeddings", "norm_f"


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    renamed = {new: config.fields[old] for old, new in _OLD_NAMES.items() if old in config.fields}
    config = config.with_defaults(**_DEFAULTS).with_fields(**renamed)
    norm = NormConfig(config.positive("layer_norm_epsilon", 1e-5))
    mixers = {
        "M": lambda: _mamba(config, dtype, norm.eps),
        "*": lambda: Attention(readers.read_attention(config, rope_reader=None), dtype),
        "E": lambda: ExpertBlock(config, dtype),
        "-": lambda: _mlp(config, dtype, "intermediate_size"),
    }
    kinds = config.get("layers_block_type", config.get("layer_types"))
    layers = [
        Layer(RMSNorm(config.size("hidden_size"), norm, dtype), mixers[symbol]())
        for symbol in read_pattern(config, "hybrid_override_pattern", "layers_block_type", kinds)
    ]
    return CausalLM(config, Backbone(config, layers, norm, dtype))


def read_pattern(config: HFConfig, name: str, list_name: str, kinds: Any) -> list[str]:
    """A symbol for each layer. `kinds` is the list that transformers saves in place of `name`."""
    pattern = config.get(name) if kinds is None else kinds
    if not isinstance(pattern, str | list) or not 0 < len(pattern) <= readers.MAX_LAYERS:
        expected = f"from 1 to {readers.MAX_LAYERS} layers"
        check.refuse(f"{name} or {list_name}", expected, pattern)
    if kinds is None:
        return [check.choice(f"each of {name}", x, tuple("M*E-")) for x in pattern]
    return [_SYMBOLS[check.choice(f"each of {list_name}", kind, _SYMBOLS)] for kind in pattern]


def _mamba(config: HFConfig, dtype: DTypeLike, eps: float) -> Mamba2:
    readers.require_silu(config, "mamba_hidden_act")
    recurrent = RecurrentConfig(
        config.size("hidden_size"),
        *readers.read_heads(config, "n_groups", "mamba_num_heads"),
        key_dim=readers.read_head_dim(config, "ssm_state_size"),
        value_dim=readers.read_head_dim(config, "mamba_head_dim"),
        num_taps=readers.read_num_taps(config, "conv_kernel"),
        eps=eps,
    )
    biases = config.flag("use_bias"), config.flag("use_conv_bias", True)
    return Mamba2(recurrent, dtype, *biases, _read_step_limits(config))


def _read_step_limits(config: HFConfig) -> tuple[float, float]:
    limits = config.get("time_step_limit", [0, None])
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        check.refuse("time_step_limit", "a lowest and a highest step", limits)
    low = check.number("the start of time_step_limit", limits[0], -math.inf, _MAX_FLOAT32)
    high = math.inf if limits[1] in _INFINITIES else limits[1]
    high = check.number("the end of time_step_limit", high, max(low, 0), math.inf)
    return max(low, 0.0), high if high < _MAX_FLOAT32 else math.inf


def _mlp(config: HFConfig, dtype: DTypeLike, width_name: str) -> UngatedMLP:
    check.choice("mlp_hidden_act", config.get("mlp_hidden_act", "relu2"), ("relu2",))
    sizes = config.size("hidden_size"), config.size(width_name)
    return UngatedMLP(*sizes, dtype, squared_relu, config.flag("mlp_bias"))


_OMNI = ("NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Omni_Reasoning_V3")
FAMILY = Family(
    build,
    ("nemotron_h", "nemotron_h_omni", *_OMNI),
    ("NemotronHForCausalLM", *_OMNI),
    skipped=(
        *("mtp.", "vision_", "mlp1.", "sound_"),
        *("multi_modal_projector.", "audio_tower.", "embed_audio."),
    ),
    parsers=Parsers("qwen3", "qwen3_coder"),
    towers=(radio.TOWER, parakeet.TOWER),
)
