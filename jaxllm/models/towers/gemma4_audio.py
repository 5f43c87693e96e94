"""The audio tower of the small Gemma 4s: a conformer that looks only a short way back."""

import math
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.linear import Linear, declare, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.media.mel import MelSpectrum
from jaxllm.media.processors.gemma4_audio import FRAMES_PER_ROW, MAX_SAMPLES, MelProcessor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.conformer import MAX_MELS, MAX_TAPS, Convolution, MelTower, sinusoids
from jaxllm.models.towers.encoder import run_blocks
from jaxllm.models.towers.gemma4_layers import ClippedLinear, Embedder
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.settings import MAX_LAYERS, divide, read_activation
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_DEFAULTS = {"hidden_size": 1024, "num_attention_heads": 8, "rms_norm_eps": 1e-6}
_DEFAULTS |= {"attention_chunk_size": 12, "attention_context_left": 13}
_FIXED_EPS = 1e-6  # most norms ignore the config's
# The extractor's settings that no published model changes.
_FIXED_SETTINGS = {"dither": 0, "preemphasis": 0, "input_scale_factor": 1}
_FIXED_NULLS = "per_bin_mean", "per_bin_stddev"


def _read_audio(config: HFConfig) -> HFConfig:
    return config.section("audio_config").with_defaults(**_DEFAULTS)


def _read_channels(audio: HFConfig) -> list[int]:
    """Of the two convolutions. The first has as many as there are mels."""
    name = "subsampling_conv_channels"
    if len(channels := audio.integers(name, [128, 32])) != 2:
        check.refuse(name, "two sizes", channels)
    return [check.integer(f"each of {name}", count, 1, MAX_MELS) for count in channels]


def _linear(
    audio: HFConfig, dtype: DTypeLike, widen_in: int = 1, widen_out: int = 1
) -> ClippedLinear:
    size = audio.size("hidden_size")
    linear = Linear(widen_in * size, widen_out * size, dtype)
    return ClippedLinear(linear, audio.flag("use_clipped_linears", True))


class ClippedNorm(RMSNorm):
    """Its input is bounded first."""

    def __init__(self, audio: HFConfig, dtype: DTypeLike, eps: float = _FIXED_EPS) -> None:
        super().__init__(audio.size("hidden_size"), NormConfig(eps), dtype)
        self.bound = min(audio.positive("gradient_clipping", 1e10), float(jnp.finfo(dtype).max))

    def __call__(self, x: jax.Array, num_groups: int = 1) -> jax.Array:
        return super().__call__(jnp.clip(x, -self.bound, self.bound))


class FeedForward(nnx.Module):
    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        self.pre_layer_norm = ClippedNorm(audio, dtype)
        self.ffw_layer_1 = _linear(audio, dtype, widen_out=4)
        self.activation = read_activation(audio, "hidden_act", "silu")
        self.ffw_layer_2 = _linear(audio, dtype, widen_in=4)
        self.post_layer_norm = ClippedNorm(audio, dtype)
        self.gain = audio.positive("residual_weight", 0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.activation(self.ffw_layer_1(self.pre_layer_norm(x)))
        return self.gain * self.post_layer_norm(self.ffw_layer_2(hidden))


class Attention(nnx.Module):
    """A row sees `window` rows, the last of which is itself, so it never sees padding."""

    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        size, num_heads = audio.size("hidden_size"), audio.size("num_attention_heads")
        self.head_dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        self.window = audio.size("attention_context_left", limit=MAX_TAPS) - 1
        if (
            audio.get("attention_context_right")
            or audio.size("attention_chunk_size") != self.window
        ):
            raise InvalidArgumentError(
                "attention_context_left must be attention_chunk_size + 1, and "
                "attention_context_right must be 0"
            )
        self.cap = audio.positive("attention_logit_cap", 50.0)
        self.q_proj, self.k_proj, self.v_proj, self.post = (_linear(audio, dtype) for _ in range(4))
        self.relative_k_proj = Linear(size, size, dtype)
        self.per_dim_scale = declare((self.head_dim,), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        distances = np.arange(self.window)
        waves = sinusoids(distances, x.shape[-1] // 2, endpoint=True).mT.reshape(self.window, -1)
        q, k, v, relative = (
            split_heads(y.astype(jnp.float32), self.head_dim)
            for y in (
                *(self.q_proj(x), self.k_proj(x), self.v_proj(x)),
                self.relative_k_proj(waves.astype(x.dtype)),
            )
        )
        gains = jax.nn.softplus(self.per_dim_scale[...].astype(jnp.float32))
        q *= gains / (math.sqrt(self.head_dim) * math.log(2))
        k *= math.log2(1 + math.e)
        seen = jnp.arange(len(x))[:, None] - distances  # [row, distance]
        scores = (q[:, None] * (k[seen] + relative)).sum(-1)
        capped = self.cap * jnp.tanh(scores / self.cap)
        weights = jax.nn.softmax(capped, axis=1, where=seen[..., None] >= 0)
        mixed = (weights[..., None] * v[jnp.maximum(seen, 0)]).sum(1)
        return self.post(mixed.reshape(x.shape).astype(x.dtype))


class LightConvolution(nnx.Module):
    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        size, eps = audio.size("hidden_size"), audio.positive("rms_norm_eps")
        self.pre_layer_norm = RMSNorm(size, NormConfig(eps), dtype)
        self.linear_start = _linear(audio, dtype, widen_out=2)
        shape = size, 1, audio.size("conv_kernel_size", 5, MAX_TAPS)
        self.depthwise_conv1d = Convolution(shape, dtype, bias=False)
        self.conv_norm = ClippedNorm(audio, dtype, eps)
        self.activation = read_activation(audio, "hidden_act", "silu")
        self.linear_end = _linear(audio, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        gated = jax.nn.glu(self.linear_start(self.pre_layer_norm(x)))
        mixed = self.conv_norm(self.depthwise_conv1d(gated, is_causal=True))
        return self.linear_end(self.activation(mixed))


class Layer(nnx.Module):
    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        norm = partial(ClippedNorm, audio, dtype)
        self.feed_forward1, self.feed_forward2 = (FeedForward(audio, dtype) for _ in range(2))
        self.self_attn, self.lconv1d = Attention(audio, dtype), LightConvolution(audio, dtype)
        self.norm_pre_attn, self.norm_post_attn, self.norm_out = norm(), norm(), norm()

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.feed_forward1(x)
        x += self.norm_post_attn(self.self_attn(self.norm_pre_attn(x)))
        x += self.lconv1d(x)
        return self.norm_out(x + self.feed_forward2(x))


class AudioTower(MelTower):
    frames_per_row = FRAMES_PER_ROW

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        audio = _read_audio(config)
        size, eps = audio.size("hidden_size"), audio.positive("rms_norm_eps")
        self.num_mels, num_channels = channels = _read_channels(audio)
        first, second = (
            Group(
                conv=Convolution((out_size, in_size, 3, 3), dtype, bias=False),
                norm=LayerNorm(out_size, eps, dtype, bias=False),
            )
            for in_size, out_size in zip((1, self.num_mels), channels, strict=True)
        )
        num_bands = divide(self.num_mels, FRAMES_PER_ROW, "the mels by the subsampling")
        projection = Linear(num_bands * num_channels, size, dtype)
        self.subsample_conv_projection = Group(
            layer0=first, layer1=second, input_proj_linear=projection
        )
        num_layers = audio.size("num_hidden_layers", 12, MAX_LAYERS)
        self.layers = nnx.List(Layer(audio, dtype) for _ in range(num_layers))
        width = audio.size("output_proj_dims", 1536)
        self.output_proj = Linear(size, width, dtype, bias=True)
        self.embed_audio = Embedder(width, config.language_model().size("hidden_size"), eps, dtype)
        self.bytes_per_frame = 6 * self.num_mels**2 + 4 * size * self.layers[0].self_attn.window

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        front = self.subsample_conv_projection
        x = arrays["frames"][..., None].astype(self.output_proj.dtype)
        for layer in (front.layer0, front.layer1):
            x, size = layer.conv.halve(x, size)
            x = jax.nn.relu(layer.norm(x))
        x = run_blocks(self.layers, front.input_proj_linear(x.reshape(len(x), -1)))
        return self.embed_audio(self.output_proj(x))


def _build_processor(config: HFConfig, settings: HFConfig) -> MelProcessor:
    for name, value in (_FIXED_SETTINGS | dict.fromkeys(_FIXED_NULLS)).items():
        if settings.get(name, value) != value:
            raise InvalidArgumentError(f"a feature extractor with {name} is not supported")
    rate, num_mels = settings.size("sampling_rate", 16_000), _read_channels(_read_audio(config))[0]
    check.integer("feature_size", settings.get("feature_size", 128), num_mels, num_mels)
    # Like transformers, this ignores the lengths in samples that it saves beside these.
    frame_length = round(rate * settings.positive("frame_length_ms", 20) / 1000)
    hop_length = round(rate * settings.positive("hop_length_ms", 10) / 1000)
    shortest_hop = -(-MAX_SAMPLES // MelTower.buckets[-1])
    spectrum = MelSpectrum(
        sampling_rate=rate,
        num_mels=num_mels,
        frame_length=check.integer("a frame's length", frame_length, 2, 2**13),
        hop_length=check.integer("the hop's length", hop_length, shortest_hop, 2**13),
        fft_length=2 ** ((frame_length - 1).bit_length() + settings.flag("fft_overdrive")),
        band_hz=(
            check.number("min_frequency", settings.get("min_frequency", 0), 0, rate),
            settings.positive("max_frequency", 8000),
        ),
        is_periodic=True,
        is_slaney=False,
        power=1,
        floor=settings.positive("mel_floor", 1e-3),
    )
    return MelProcessor(sampling_rate=rate, spectrum=spectrum)


TOWER = TowerSpec(
    "audio",
    "audio_config",
    AudioTower,
    _build_processor,
    {
        "model.audio_tower.": "",
        "model.embed_audio.": "embed_audio.",
        "audio_tower.": "",
        "embed_audio.": "embed_audio.",
    },
)
