import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.layers.routing import softmax_route, top_route


@pytest.mark.parametrize("num_tokens", [3, 3000], ids=["compared", "sorted"])
def test_the_highest_scores_win_and_ties_go_to_the_first(num_tokens):
    scores = np.random.default_rng(0).integers(-40, 1, (num_tokens, 128)).astype(np.float32)
    scores[0] = -np.inf
    experts, weights = top_route(jnp.asarray(scores), 8)
    np.testing.assert_array_equal(experts, np.argsort(-scores, kind="stable")[:, :8])
    np.testing.assert_array_equal(weights, -np.sort(-scores)[:, :8])


@pytest.mark.parametrize("num_tokens", [3, 3000], ids=["compared", "sorted"])
def test_nan_is_passed_on_and_still_names_real_experts(num_tokens):
    logits = np.zeros((num_tokens, 128), np.float32)
    logits[0] = logits[1, 77] = np.nan
    experts, weights = softmax_route(jnp.asarray(logits), 4)
    assert experts[:3].tolist() == [[0, 1, 2, 3], [77, 0, 1, 2], [0, 1, 2, 3]]
    assert np.isnan(weights[:3]).all(axis=1).tolist() == [True, True, False]
