"""Replayed experts, against transformers with the choice of its routers overridden."""

import itertools

import numpy as np
import pytest
import torch

from jaxllm.errors import InvalidArgumentError
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VOCAB_SIZE, make_reference, make_variant
from tests.support.training import (
    assert_same_results,
    load_reference,
    logprobs_and_gradients,
    reference_results,
)

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
# Their expert layers, experts and choices.
SIZES = {"qwen3_moe": (2, 6, 2)}
if IS_EXHAUSTIVE:
    SIZES |= dict.fromkeys(("qwen3_5_moe", "qwen3_next", "gemma4"), (2, 6, 2))
    SIZES |= {"nemotron_h": (1, 6, 2), "gpt_oss": (2, 6, 4), "llama4": (1, 4, 1)}


def make(variant):
    if variant == "qwen3_moe":  # with a dense layer between two of experts
        return make_reference(variant, num_hidden_layers=3, mlp_only_layers=[1], **_EXPERTS)
    return make_variant(variant)


def replaying_top_k(routed, num_experts):
    """It is called for each row, and within that for each layer."""
    top_k, calls = torch.topk, itertools.product(range(len(routed)), range(routed.shape[2]))

    def replay(scores, k, *arguments, **keywords):
        if scores.shape[-1] != num_experts:
            return top_k(scores, k, *arguments, **keywords)
        row, layer = next(calls)
        own = scores.reshape(-1, num_experts).argsort(descending=True).tolist()
        given = [*routed[row, :, layer].tolist(), []]
        chosen = [
            list(dict.fromkeys(x for x in first + rest if x >= 0))[:k]
            for first, rest in zip(given, own, strict=True)
        ]
        indices = torch.tensor(chosen).reshape(*scores.shape[:-1], k)
        return scores.gather(-1, indices), indices

    return replay


@pytest.mark.slow
@pytest.mark.parametrize("variant", SIZES)
def test_values_and_the_routers_gradients(variant, tmp_path, monkeypatch):
    reference, rng = make(variant), np.random.default_rng(0)
    model, (num_layers, num_experts, num_choices) = (
        load_reference(reference, tmp_path),
        SIZES[variant],
    )
    batch = rng.integers(VOCAB_SIZE, size=(2, 20)), rng.standard_normal((2, 19), np.float32)
    routed = rng.random((2, 19, num_layers, num_experts)).argsort()[..., :num_choices]
    routed[rng.random(routed.shape) < 0.3] = -1
    actual = logprobs_and_gradients(model, *batch, routed_experts=routed.astype(np.int8))
    monkeypatch.setattr(torch, "topk", replaying_top_k(routed, num_experts))
    assert_same_results(actual, reference_results(reference, *batch, np.ones((2, 20), int)))


def test_routes_of_another_model_are_refused(tmp_path):
    model = load_reference(make("qwen3_moe"), tmp_path)
    with pytest.raises(InvalidArgumentError, match=r"must be \(4, 2, 2\).* got \(4, 3, 2\)"):
        model([1, 2, 3, 4], routed_experts=np.zeros((4, 3, 2), int))
    with pytest.raises(InvalidArgumentError, match="routed_experts must be below 6, got 6"):
        model([1, 2, 3, 4], routed_experts=np.full((4, 2, 2), 6))
