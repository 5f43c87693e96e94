"""The module from `load_model` on packed and padded rows, against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.models.training import passes
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, VOCAB_SIZE, make_variant
from tests.support.training import (
    assert_same_results,
    by_name,
    load,
    load_reference,
    logprobs_and_gradients,
    random_segment_ids,
    reference_results,
    relative_error,
)

# Between them: both recurrences, windows, chunks, sinks, borrowed keys and every kind of expert.
SAMPLED = ("qwen3_5_moe", "nemotron_h", "gemma4-small", "gpt_oss", "llama4")
TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(2, 12))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    reference = make_variant("qwen3")
    return load_reference(reference, tmp_path_factory.mktemp("model")), reference


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else SAMPLED)
def test_packed_and_padded_rows_match_separate_sequences(variant, tmp_path):
    reference = make_variant(variant)
    model = load_reference(reference, tmp_path)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        segment_ids = random_segment_ids(rng, 3, 140)
        segment_ids[2] *= seed > 0  # a row of nothing but padding
        tokens = np.where(segment_ids, rng.integers(VOCAB_SIZE, size=segment_ids.shape), -100)
        weights = rng.standard_normal((3, 139), np.float32)
        options = {"segment_ids": segment_ids, "temperature": 0.7}
        actual = logprobs_and_gradients(model, tokens, weights, **options)
        assert_same_results(actual, reference_results(reference, tokens, weights, **options))


def test_logits_and_hidden_states_with_padding_on_the_left(pair):
    model, reference = pair
    mask = np.arange(12) >= np.array([[5], [0]])
    logits = model(TOKENS, segment_ids=mask)
    hidden = model.hidden_states(TOKENS, segment_ids=mask)
    logprobs, same = model.token_logprobs(TOKENS, segment_ids=mask, return_hidden_states=True)
    with torch.no_grad():
        expected = reference(torch.tensor(TOKENS[:1, 5:]), output_hidden_states=True)
    np.testing.assert_allclose(logits[0, 5:], expected.logits[0], atol=1e-4)
    np.testing.assert_allclose(hidden[0, 5:], expected.hidden_states[-1][0], atol=1e-4)
    np.testing.assert_array_equal(hidden, same)
    assert not any(x[0, :5].any() for x in (logits, hidden, logprobs))


def test_positions_are_those_of_rope(pair):
    model, reference = pair
    positions = np.arange(12) * 7 + 3
    with torch.no_grad():
        ids, places = torch.tensor(TOKENS), torch.tensor(positions[None])
        expected = reference(ids, position_ids=places, attention_mask=torch.ones_like(ids)).logits
    np.testing.assert_allclose(model(TOKENS, positions=positions), expected, atol=1e-4)


def test_an_id_that_comes_back_starts_a_new_segment(pair):
    again, distinct = np.repeat([1, 2, 1], 4), np.repeat([1, 2, 3], 4)
    first, second = (pair[0](TOKENS, segment_ids=x) for x in (again, distinct))
    np.testing.assert_array_equal(first, second)


def test_the_head_in_chunks_with_a_temperature_for_each_row(pair, monkeypatch):
    monkeypatch.setattr(passes, "MAX_LOGITS", 9 * VOCAB_SIZE)
    rng = np.random.default_rng(1)
    tokens, temperatures = rng.integers(VOCAB_SIZE, size=(2, 1, 19)), np.array([[0.5], [2.0]])
    weights = rng.standard_normal((2, 1, 18), np.float32)

    def from_logits(model):
        logprobs = jax.nn.log_softmax(model(tokens) / temperatures[..., None, None])
        own = jnp.take_along_axis(logprobs[..., :-1, :], tokens[..., 1:, None], -1)[..., 0]
        return (own * weights).sum(), own

    gradients, expected = jax.jit(nnx.grad(from_logits, has_aux=True))(pair[0])
    actual = logprobs_and_gradients(pair[0], tokens, weights, temperature=temperatures)
    assert_same_results(actual, (expected, by_name(gradients)))


def test_a_last_token_outside_the_vocabulary_gives_nan(pair):
    assert np.isnan(pair[0].token_logprobs([1, 2, VOCAB_SIZE])[-1])


@pytest.mark.slow
def test_a_closure_vmap_and_forward_mode(tmp_path):
    model = load_reference(make_variant("qwen3_5_moe" if IS_EXHAUSTIVE else "qwen3_moe"), tmp_path)
    weights = np.ones((2, 11), np.float32)
    logprobs, gradients = logprobs_and_gradients(model, TOKENS, weights)
    np.testing.assert_allclose(jax.jit(jax.vmap(model.token_logprobs))(TOKENS), logprobs, atol=1e-4)
    slope = jax.jit(lambda m: jax.jvp(lambda m: m.token_logprobs(TOKENS).sum(), (m,), (m,))[1])
    expected = sum(np.vdot(gradients[name], x) for name, x in by_name(model).items())
    np.testing.assert_allclose(slope(model), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else ["gemma4"])
def test_master_weights_compute_as_bfloat16_ones_do(variant, tmp_path):
    exact = load_reference(make_variant(variant), tmp_path)
    master, plain = load(tmp_path, "bfloat16", param_dtype="float32"), load(tmp_path, "bfloat16")
    jax.tree.map(np.testing.assert_array_equal, by_name(master), by_name(exact))
    weights = np.ones((2, 11), np.float32)
    logprobs, gradients = logprobs_and_gradients(master, TOKENS, weights)
    expected, rounded = logprobs_and_gradients(plain, TOKENS, weights)
    np.testing.assert_array_equal(logprobs, expected)
    for name, gradient in gradients.items():
        assert gradient.dtype == jnp.float32
        assert relative_error(gradient, rounded[name]) < 2**-7, name


@pytest.mark.slow
def test_bfloat16_gradients_are_as_close_as_transformers(tmp_path):
    """One token is so frequent that its embedding's gradient cannot be summed in bfloat16."""
    reference, rng = make_variant("llama").bfloat16(), np.random.default_rng(0)
    model = load_reference(reference, tmp_path, dtype="bfloat16")
    tokens = np.where(rng.random((16, 100)) < 0.9, 7, rng.integers(VOCAB_SIZE, size=(16, 100)))
    batch = tokens, np.ones((16, 99), np.float32)
    _, ours = logprobs_and_gradients(model, *batch)
    _, theirs = reference_results(reference, *batch, np.ones_like(tokens))
    _, exact = reference_results(reference.float(), *batch, np.ones_like(tokens))
    for name in (name for name, x in exact.items() if x.ndim == 2):
        errors = [relative_error(x[name], exact[name]) for x in (ours, theirs)]
        assert errors[0] < 1.5 * errors[1], name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_ids": [1.5, 2]}, "dtype of token_ids must be an integer type, got 'float32'"),
        ({"token_ids": [[1], [2, 3]]}, "token_ids must be an array of integers"),
        ({"token_ids": []}, "not empty"),
        ({"segment_ids": np.ones((2, 11), int)}, r"segment_ids must be \(2, 12\), got \(2, 11\)"),
        ({"positions": 3}, "shape of positions"),
        ({"temperature": 0}, "temperature must be a finite number above 0"),
        ({"temperature": [1, 1, 1]}, r"shape of temperature must be \(2,\)"),
        ({"routed_experts": np.zeros((2, 12, 1, 2), int)}, "this model has no experts"),
    ],
)
def test_bad_arguments(pair, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        pair[0].token_logprobs(**{"token_ids": TOKENS} | arguments)


@pytest.mark.parametrize("option", ["param_dtype", "mesh", "attention"])
def test_bad_keywords(option, tiny_folder):
    with pytest.raises(InvalidArgumentError, match=f"{option} must be"):
        load(tiny_folder, **{option: "float16"})
