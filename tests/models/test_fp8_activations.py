"""Which checkpoints get FP8 activations, against transformers that rounds alike."""

import copy

import numpy as np
import pytest

from tests.support import quantizers as q
from tests.support.engine import with_fp8_activations
from tests.support.fp8_oracle import BLOCKS, SCHEME, prompt_logprobs, save_fp8
from tests.support.helpers import generate, greedy, random_prompts, small_engine

pytestmark = pytest.mark.slow

CHANNELS = q.compressed_fp8(strategy="channel")
W8A8 = copy.deepcopy(CHANNELS.config)
W8A8["config_groups"]["group_0"]["input_activations"] = {
    "type": "float",
    "num_bits": 8,
    "dynamic": True,
}
MODELOPT = {"quantization": {"quant_algo": "FP8"}}


def score(llm, length=100):
    return generate(llm, random_prompts(length), greedy(1, prompt_logprobs=0))[0]


def start(folder, **keywords):
    with with_fp8_activations():
        return small_engine(folder, max_num_batched_tokens=128, **keywords)


@pytest.mark.parametrize(
    ("family", "quantize", "scheme"),
    [
        ("qwen3_moe", BLOCKS, SCHEME),
        ("llama", CHANNELS, W8A8),
        ("llama", q.modelopt_fp8, MODELOPT),
        ("llama", BLOCKS, SCHEME),
    ],
    ids=["experts", "channels", "tensors", "blocks"],
)
def test_activations_are_rounded_as_declared(family, quantize, scheme, tmp_path):
    model = save_fp8(tmp_path, family, quantize, scheme)
    with start(tmp_path) as llm:
        output = score(llm)
        llm.sleep(2)
        llm.wake_up()
        assert score(llm).prompt_logprobs == output.prompt_logprobs
    ours, rounded, plain = prompt_logprobs(output, model)
    # A median, since one value that rounds the other way moves every later token a little.
    assert np.median(np.abs(ours - rounded)) < np.median(np.abs(plain - rounded)) / 20


def test_two_devices_round_what_their_parts_allow(tmp_path):
    model = save_fp8(tmp_path, "llama")
    with start(tmp_path, tensor_parallel_size=2) as llm:
        ours, rounded, plain = prompt_logprobs(score(llm), model)
    assert 0.3 < np.std(ours - plain) / np.std(rounded - plain) < 1.5


@pytest.mark.parametrize(
    ("quantize", "scheme", "keywords", "length"),
    [
        (CHANNELS, CHANNELS.config, {}, 100),
        (q.fp8_blocks, SCHEME | {"weight_block_size": [16, 32]}, {}, 100),
        (BLOCKS, SCHEME, {"fp8_activations": False}, 100),
        (BLOCKS, SCHEME, {}, 64),
    ],
    ids=["not declared", "small blocks", "turned off", "few tokens"],
)
def test_other_activations_are_left_alone(quantize, scheme, keywords, length, tmp_path):
    model = save_fp8(tmp_path, "llama", quantize, scheme)
    with start(tmp_path, **keywords) as llm:
        ours, _, plain = prompt_logprobs(score(llm, length), model)
    np.testing.assert_allclose(ours, plain, atol=1e-4)
