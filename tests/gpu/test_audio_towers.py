"""Gemma 4's audio tower and Nemotron Omni's two, at their real widths, in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import name_of, named_shapes
from jaxllm.models.towers import gemma4_audio, parakeet, radio
from pallas_kernels.backend import Backend, choose_backend
from tests.kernels.common import assert_rows_close
from tests.support.pictures import picture
from tests.support.pretend_cudnn import pretend_cudnn
from tests.support.sounds import make_sound

_LAYERS = {"num_hidden_layers": 2}
CONFIG = HFConfig(
    {
        "llm_config": {"hidden_size": 2688},
        "vision_config": _LAYERS,
        "audio_config": _LAYERS | {"num_mel_bins": 128, "convolution_bias": False},
    }
)
SPECS = {"gemma4": gemma4_audio.TOWER, "parakeet": parakeet.TOWER, "radio": radio.TOWER}


def random_weights(tower):
    """Each is exact in bfloat16."""
    rng, weights = np.random.default_rng(0), {}
    for name, parameter in named_shapes(tower).items():
        values = rng.standard_normal(parameter.shape, np.float32)
        if name.endswith(("_min", "_max")):
            values = np.float32(4 if name.endswith("_max") else -4)
        elif values.ndim == 1:
            values = 0.1 * values + name.endswith(("weight", "running_var"))
        else:
            values *= values[0].size ** -0.5
        weights[name] = np.asarray(values).astype(jnp.bfloat16).astype(np.float32)
    return weights


def call(graph, weights, arrays, size, backend):
    return nnx.merge(graph, weights)(arrays, size, backend)


def our_rows(spec, weights, crop, device, dtype):
    tower = spec.build(CONFIG, dtype)
    for path, parameter in nnx.iter_graph(tower):
        if isinstance(parameter, nnx.Param):
            values = weights[name_of(path)].astype(parameter.dtype)
            parameter.set_value(jax.device_put(values, device))
    arrays = tower.pad(crop, min(x for x in tower.buckets if x >= crop.size))
    arguments = *nnx.split(tower), arrays, np.int32(crop.size), choose_backend(device, dtype)
    return np.asarray(jax.jit(call, static_argnums=(0, 4))(*arguments))[: crop.num_rows]


@torch.no_grad()
def transformers_rows(weights, samples):
    config = transformers.Gemma4AudioConfig(**_LAYERS)
    model = transformers.Gemma4AudioModel(config).eval()
    text = transformers.Gemma4TextConfig(**CONFIG.get("llm_config"))
    model.embed_audio = Gemma4MultimodalEmbedder(config, text)
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    inputs = transformers.Gemma4AudioFeatureExtractor()([samples], return_tensors="pt")
    output = model(inputs["input_features"], inputs["input_features_mask"])
    return model.embed_audio(output.last_hidden_state)[output.attention_mask].numpy()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPECS)
def test_rows_match_those_in_float32(name):
    spec = SPECS[name]
    item = picture(320, 240) if name == "radio" else make_sound(4, noise=0.01)
    [crop] = spec.build_processor(CONFIG, HFConfig({})).prepare(item).crops
    weights = random_weights(spec.build(CONFIG, jnp.float32))
    if name == "gemma4":
        expected = transformers_rows(weights, item)
    else:  # transformers 5.17 lacks Omni
        expected = our_rows(spec, weights, crop, jax.devices("cpu")[0], jnp.float32)
    rows = our_rows(spec, weights, crop, jax.devices()[0], jnp.bfloat16)
    assert_rows_close(rows, expected, "bfloat16", rounds=3)


@pytest.mark.parametrize("name", SPECS)
def test_the_largest_bucket_lowers_for_cuda(name):
    tower = SPECS[name].build(CONFIG, jnp.bfloat16)
    arrays, backend = tower.input_shapes(tower.buckets[-1]), Backend(mosaic=True)
    with pretend_cudnn():
        traced = jax.jit(call, static_argnums=(0, 4)).trace(*nnx.split(tower), arrays, 9, backend)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("cudnn" in text) == (name == "radio")
