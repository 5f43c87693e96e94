"""The module from `load_model` on the GPU, where cuDNN runs most of its attention."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch

from tests.support.families import VOCAB_SIZE, make_variant
from tests.support.gpu_models import save_at_real_widths
from tests.support.training import (
    assert_same_results,
    load,
    load_reference,
    logprobs_and_gradients,
    random_segment_ids,
    reference_results,
    relative_error,
    segments_of,
)

pytestmark = pytest.mark.gpu

LENGTH = 2100  # in two of cuDNN's buckets, and three spans of a recurrence
# Whether cuDNN takes some of its layers.
FAMILIES = dict.fromkeys(("qwen3", "qwen3_5_moe", "nemotron_h", "gemma4-small", "llama4"), True)
FAMILIES["gpt_oss"] = False


class SameRoutes:
    """Gives bfloat16 the experts of float32, or the few that differ would decide the errors."""

    def __init__(self):
        self.calls, self.top_k = [], torch.topk

    def record(self, scores, k, *arguments, **keywords):
        result = self.top_k(scores, k, *arguments, **keywords)
        if scores.shape[-1] > 1:  # and not Nemotron's one group
            self.calls.append(result[1])
        return result

    def replay(self, scores, k, *arguments, **keywords):
        if scores.shape[-1] == 1:
            return self.top_k(scores, k, *arguments, **keywords)
        indices = self.calls.pop(0)
        return scores.gather(-1, indices), indices

    def by_token(self, segment_ids):
        segments = list(segments_of(segment_ids))
        num_layers, num_choices = len(self.calls) // len(segments), self.calls[0].shape[-1]
        routed = np.full((*segment_ids.shape, num_layers, num_choices), -1)
        for index, indices in enumerate(self.calls):
            row, own = segments[index // num_layers]
            routed[row, own, index % num_layers] = indices.reshape(-1, num_choices).cpu().numpy()
        return routed


def random_batch(length, vocab_size):
    rng = np.random.default_rng(0)
    tokens, weights = rng.integers(vocab_size, size=(2, length)), rng.random((2, length - 1), "f")
    return tokens, weights, random_segment_ids(rng, 2, length)


@pytest.mark.parametrize(
    ("family", "is_packed"), [("qwen3", False), *((x, True) for x in FAMILIES)]
)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(family, is_packed, tmp_path):
    read = save_at_real_widths(family, tmp_path).from_pretrained
    tokens, weights, segment_ids = random_batch(LENGTH, 4096)
    separate = tokens, weights, segment_ids if is_packed else np.ones_like(segment_ids)
    routes = SameRoutes()
    with mock.patch.object(torch, "topk", routes.record):
        exact = reference_results(read(tmp_path, dtype=torch.float32).cuda(), *separate)
    options = {"segment_ids": segment_ids} if is_packed else {}
    options |= {"routed_experts": routes.by_token(separate[2])} if routes.calls else {}
    with mock.patch.object(torch, "topk", routes.replay):
        theirs = reference_results(read(tmp_path, dtype=torch.bfloat16).cuda(), *separate)
    torch.cuda.empty_cache()
    model = load(tmp_path, "bfloat16")
    lowered = logprobs_and_gradients.lower(model, tokens, weights, **options)
    assert ("__cudnn$fmhaSoftmaxBackward" in lowered.as_text()) == FAMILIES[family]
    ours = jax.device_get(lowered.compile()(model, tokens, weights, **options))
    assert all(np.isfinite(x).all() for x in ours[1].values())

    def errors(results):
        matrices = [
            relative_error(results[1][name], x) for name, x in exact[1].items() if x.ndim > 1
        ]
        return np.array([relative_error(results[0], exact[0]), np.mean(matrices), max(matrices)])

    print(f"{family}: logprobs, mean and worst gradient {errors(ours)}, theirs {errors(theirs)}")
    assert (errors(ours) <= 1.5 * errors(theirs)).all()


@pytest.mark.parametrize("variant", ["qwen3_5_moe", "gpt_oss"])
def test_float32_is_not_rounded_to_tf32(variant, tmp_path):
    reference = make_variant(variant, swiglu_limit=7.0)  # transformers 5.17 ignores any other
    tokens, weights, segment_ids = random_batch(600, VOCAB_SIZE)
    model = load_reference(reference, tmp_path)
    actual = logprobs_and_gradients(model, tokens, weights, segment_ids=segment_ids)
    assert_same_results(actual, reference_results(reference, tokens, weights, segment_ids))
