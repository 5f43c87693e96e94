"""Nemotron Omni's audio tower, Parakeet: a conformer that hears the whole of a clip."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.linear import Linear, declare, precision_for, split_heads
from jaxllm.layers.projections import ParallelProjections
from jaxllm.media.mel import MelSpectrum
from jaxllm.media.processors.nemotron_omni import AudioProcessor
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import conformer, encoder
from jaxllm.models.towers.conformer import MAX_MELS, MAX_TAPS, Convolution, MelTower
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.radio import Projector
from jaxllm.models.towers.settings import MAX_LAYERS, divide, read_activation
from jaxllm.models.towers.tower import TowerSpec
from pallas_kernels.backend import Backend

_DEFAULTS = {"hidden_size": 1024, "num_attention_heads": 8, "num_mel_bins": 80}
_SUBSAMPLING = {"subsampling_factor": 8, "subsampling_conv_stride": 2}
_SUBSAMPLING |= {"subsampling_conv_kernel_size": 3}
_FRAMES_PER_ROW, _EPS = 8, 1e-5


def _read_audio(config: HFConfig) -> HFConfig:
    for name in ("audio_config", "sound_config"):
        if config.get(name):
            return config.section(name).with_defaults(**_DEFAULTS)
    raise InvalidArgumentError("the config has no sound_config")


class Subsampling(nnx.Module):
    """Halves time and frequency three times."""

    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        for name, value in _SUBSAMPLING.items():
            check.integer(name, audio.get(name, value), value, value)
        self.num_channels = count = audio.size("subsampling_conv_channels", 256)
        strided, pointwise = (count, 1, 3, 3), (count, count, 1, 1)
        shapes = {0: strided, 2: strided, 3: pointwise, 5: strided, 6: pointwise}
        self.layers = Group(**{str(i): Convolution(x, dtype, True) for i, x in shapes.items()})
        check.choice("subsampler_hidden_act", audio.get("subsampler_hidden_act", "relu"), ("relu",))
        num_mels = audio.size("num_mel_bins", limit=MAX_MELS)
        num_bands = divide(num_mels, _FRAMES_PER_ROW, "num_mel_bins by subsampling_factor")
        self.linear = Linear(count * num_bands, audio.size("hidden_size"), dtype, bias=True)

    def __call__(self, frames: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = frames[..., None].astype(self.linear.dtype)
        for strided, pointwise in (("0", None), ("2", "3"), ("5", "6")):
            x, length = getattr(self.layers, strided).halve(x, length)
            x = jax.nn.relu(getattr(self.layers, pointwise)(x) if pointwise else x)
        return self.linear(conformer.without_padding(x, length).mT.reshape(len(x), -1)), length


class Attention(ParallelProjections):
    """Transformer-XL's, in which a score has a term for the distance between the two rows."""

    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        size, num_heads = audio.size("hidden_size"), audio.size("num_attention_heads")
        self.head_dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        bias = audio.flag("attention_bias")
        self.declare_projections(size, dtype, bias, q_proj=size, k_proj=size, v_proj=size)
        self.o_proj = Linear(size, size, dtype, bias)
        self.relative_k_proj = Linear(size, size, dtype)
        self.bias_u, self.bias_v = (declare((num_heads, self.head_dim), dtype) for _ in range(2))

    def __call__(
        self, x: jax.Array, waves: jax.Array, length: jax.Array, has_spare: jax.Array
    ) -> jax.Array:
        """`waves` are for every distance, from the most negative up."""
        parts = *self.project(x), self.relative_k_proj(waves)
        q, k, v, relative = (split_heads(part, self.head_dim) for part in parts)
        precision = precision_for(x)
        by_content, by_distance = (
            jnp.einsum(
                "qhd,khd->hqk",
                q + bias[...],
                keys,
                precision=precision,
                preferred_element_type=jnp.float32,
            )
            for bias, keys in ((self.bias_u, k), (self.bias_v, relative))
        )
        rows = jnp.arange(len(x))
        query, key = rows[:, None], rows[None]
        scores = by_content + by_distance[:, query, query - key + len(x) - 1]
        # A spare row is masked, and in transformers it then attends evenly, to itself too.
        is_real = query < length
        scores = jnp.where(is_real, scores / math.sqrt(self.head_dim), 0)
        weights = jax.nn.softmax(scores, where=key < length + (has_spare & ~is_real))
        mixed = jnp.einsum("hqk,khd->qhd", weights.astype(x.dtype), v, precision=precision)
        return self.o_proj(mixed.reshape(x.shape))


class BatchNorm(nnx.Module):
    def __init__(self, size: int, dtype: DTypeLike) -> None:
        self.weight, self.bias = declare((size,), dtype), declare((size,), dtype)
        # Rounding these would shift every row alike.
        self.running_mean, self.running_var = (declare((size,), jnp.float32) for _ in range(2))

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = (x - self.running_mean[...]) * lax.rsqrt(self.running_var[...] + _EPS)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


class ConvolutionModule(nnx.Module):
    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        size, bias = audio.size("hidden_size"), audio.flag("convolution_bias", True)
        if not (num_taps := audio.size("conv_kernel_size", 9, MAX_TAPS)) % 2:
            check.refuse("conv_kernel_size", "odd", num_taps)
        self.pointwise_conv1 = Convolution((2 * size, size, 1), dtype, bias)
        self.depthwise_conv = Convolution((size, 1, num_taps), dtype, bias)
        self.norm = BatchNorm(size, dtype)
        self.activation = read_activation(audio, "hidden_act", "silu")
        self.pointwise_conv2 = Convolution((size, size, 1), dtype, bias)

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        gated = conformer.without_padding(jax.nn.glu(self.pointwise_conv1(x)), length)
        return self.pointwise_conv2(self.activation(self.norm(self.depthwise_conv(gated))))


class Layer(nnx.Module):
    def __init__(self, audio: HFConfig, dtype: DTypeLike) -> None:
        size, activation = audio.size("hidden_size"), read_activation(audio, "hidden_act", "silu")
        sizes = size, audio.size("intermediate_size", 4096), size
        bias = audio.flag("attention_bias")
        self.feed_forward1, self.feed_forward2 = (
            encoder.MLP(sizes, dtype, activation, bias, ("linear1", "linear2")) for _ in range(2)
        )
        self.self_attn, self.conv = Attention(audio, dtype), ConvolutionModule(audio, dtype)
        norms = (LayerNorm(size, _EPS, dtype) for _ in range(5))
        self.norm_feed_forward1, self.norm_self_att = next(norms), next(norms)
        self.norm_conv, self.norm_feed_forward2, self.norm_out = norms

    def __call__(
        self, x: jax.Array, waves: jax.Array, length: jax.Array, has_spare: jax.Array
    ) -> jax.Array:
        x += 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x += self.self_attn(self.norm_self_att(x), waves, length, has_spare)
        x += self.conv(self.norm_conv(x), length)
        return self.norm_out(x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x)))


class ParakeetTower(MelTower):
    """If a clip's frames fill their last row, one *spare* row follows. No other row hears it."""

    frames_per_row = _FRAMES_PER_ROW

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        audio = _read_audio(config)
        size, self.num_mels = audio.size("hidden_size"), audio.size("num_mel_bins")
        self.subsampling = Subsampling(audio, dtype)
        self.gain = math.sqrt(size) if audio.flag("scale_input") else 1.0
        num_layers = audio.size("num_hidden_layers", 24, MAX_LAYERS)
        self.layers = nnx.List(Layer(audio, dtype) for _ in range(num_layers))
        out_size = config.language_model().size("hidden_size")
        sizes = size, audio.size("projection_hidden_size", 4096), out_size
        self.projector = Projector(sizes, dtype, audio.flag("projection_bias"))
        self.bytes_per_frame = 4 * self.num_mels * self.subsampling.num_channels + 16 * size
        self.bytes_per_frame += 1024 * audio.size("num_attention_heads")  # for the scores

    def __call__(
        self, arrays: Mapping[str, jax.Array], size: jax.Array, backend: Backend
    ) -> jax.Array:
        x, length = self.subsampling(arrays["frames"], size)
        distances = np.arange(1 - len(x), len(x))
        waves = conformer.sinusoids(distances, x.shape[-1] // 2, endpoint=False)
        waves = waves.reshape(len(distances), -1).astype(x.dtype)
        has_spare = size % _FRAMES_PER_ROW == 0
        x = encoder.run_blocks(self.layers, self.gain * x, waves, length, has_spare)
        return self.projector(x)


def _build_processor(config: HFConfig, settings: HFConfig) -> AudioProcessor:
    """NVIDIA's files have no settings for audio, and its code has these defaults."""
    audio, fft_length = _read_audio(config), settings.size("n_fft", 512, 2**13)
    rate = settings.size("sampling_rate", audio.get("sampling_rate", 16_000))
    spectrum = MelSpectrum(
        sampling_rate=rate,
        num_mels=audio.size("num_mel_bins"),
        frame_length=settings.size("win_length", 400, fft_length),
        hop_length=settings.size("hop_length", 160, fft_length),
        fft_length=fft_length,
        band_hz=(0, rate / 2),
        is_periodic=False,
        is_slaney=True,
        power=2,
        floor=2**-24,
    )
    preemphasis = check.number("preemphasis", settings.fields.get("preemphasis", 0.97) or 0, 0, 1)
    return AudioProcessor(
        sampling_rate=rate,
        spectrum=spectrum,
        preemphasis=preemphasis,
        frames_per_row=_FRAMES_PER_ROW,
    )


TOWER = TowerSpec(
    "audio",
    "vision_config",  # every Omni has this one, while that for audio has two names
    ParakeetTower,
    _build_processor,
    {
        "sound_encoder.encoder.": "",
        "sound_projection.": "projector.",
        # As transformers' model holds them.
        "audio_tower.": "",
        "embed_audio.layer_norm.": "projector.norm.",
        "embed_audio.linear_1.": "projector.linear1.",
        "embed_audio.linear_2.": "projector.linear2.",
    },
    unused=("feature_extractor.",),
)
