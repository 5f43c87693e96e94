"""Flax's adapters around every projection, against weights into which they are merged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_variant
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.training import (
    by_name,
    load,
    load_reference,
    logprobs_and_gradients,
    relative_error,
    wrap_all,
)

pytestmark = pytest.mark.slow

TOKENS = np.arange(24).reshape(2, 12)


@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else ["nemotron_h"])
def test_values_and_gradients(variant, tmp_path):
    model, merged = load_reference(make_variant(variant), tmp_path), load(tmp_path)
    adapters, weights = wrap_all(model), np.ones((2, 11), np.float32)
    for path, layer in nnx.iter_modules(merged):
        if adapter := adapters.get(".".join(map(str, path))):
            layer.weight[...] += (adapter.lora_a[...] @ adapter.lora_b[...]).T
    logprobs, gradients = logprobs_and_gradients(model, TOKENS, weights)
    expected, of_merged = logprobs_and_gradients(merged, TOKENS, weights)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    for name, adapter in adapters.items():
        wanted = (of_merged[f"{name}.weight"] @ adapter.lora_a[...]).T
        assert relative_error(gradients[f"{name}.lora_b"], wanted) < 1e-3, name


@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else ["qwen3_5_moe", "gemma4-small"])
def test_float32_adapters_leave_a_bfloat16_model_in_bfloat16(variant, tmp_path):
    model = load_reference(make_variant(variant), tmp_path, dtype="bfloat16")
    wrap_all(model)
    assert jax.eval_shape(model.hidden_states, TOKENS).dtype == jnp.bfloat16


@pytest.mark.parametrize("name", PUBLISHED_FORMATS if IS_EXHAUSTIVE else ["fp8-channels"])
def test_adapters_train_over_a_quantized_model(name, tmp_path):
    reference, _ = save_in_format(tmp_path / "quantized", *PUBLISHED_FORMATS[name])
    models = load(tmp_path / "quantized"), load_reference(reference, tmp_path / "plain")
    gradient = nnx.grad(
        lambda m: m.token_logprobs(TOKENS).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )
    for model in models:
        wrap_all(model)
    actual, expected = (by_name(jax.jit(gradient)(model)) for model in models)
    assert max(relative_error(actual[key], x) for key, x in expected.items()) < 1e-3
    with pytest.raises(InvalidArgumentError, match="param_dtype does not work with a quantized"):
        load(tmp_path / "quantized", param_dtype="float32")


def test_a_dropout_draws_new_keys_in_each_call(tiny_folder):
    model = load(tiny_folder)
    mlp = model.model.layers[0].mlp
    mlp.down_proj = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), mlp.down_proj)
    step = nnx.jit(nnx.grad(lambda model: model.token_logprobs(TOKENS).sum()))
    first, second = (by_name(step(model))["model.norm.weight"] for _ in range(2))
    assert relative_error(first, second) > 0.01
