"""The first of four devices' part of a model, alone on one GPU: its kernels against their twins.

Its sums lack the other devices' shares, which changes the values but no shape.
"""

import json

import numpy as np
import pytest

from tests.support.engine import as_first_shard_of, backend_of, without_kernels
from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.real_widths import cut_down_config

pytestmark = pytest.mark.gpu

OPTIONS = {"load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": 128}


def chosen_logprobs(token_ids, rows):
    return np.array([row[id_].logprob for id_, row in zip(token_ids, rows, strict=True)])


@pytest.fixture(autouse=True)
def first_of_four():
    with as_first_shard_of(4):
        yield


@pytest.mark.parametrize("family", ["qwen3_next-quantized", "gpt_oss-quantized", "nemotron_h"])
def test_a_shards_kernels_are_as_close_to_float32_as_the_twins(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config(family)))
    with small_engine(tmp_path, dtype="bfloat16", **OPTIONS) as llm:
        assert backend_of(llm).mosaic
        [output] = generate(llm, random_prompts(200), greedy(200, logprobs=0, prompt_logprobs=0))
    token_ids = output.prompt_token_ids + output.outputs[0].token_ids
    ours = chosen_logprobs(token_ids[1:], output.prompt_logprobs[1:] + output.outputs[0].logprobs)

    def on_twins(dtype):
        with without_kernels(), small_engine(tmp_path, dtype=dtype, **OPTIONS) as llm:
            assert not backend_of(llm).mosaic
            [scored] = generate(llm, {"prompt_token_ids": token_ids}, greedy(1, prompt_logprobs=0))
        return chosen_logprobs(token_ids[1:], scored.prompt_logprobs[1:])

    truth, twins = on_twins("float32"), on_twins("bfloat16")
    for phase in (slice(None, 200), slice(200, None)):
        errors = [np.median(np.abs(x - truth)[phase]) for x in (ours, twins)]
        print(f"{family}: median error {errors[0]:.4f}, the twins' {errors[1]:.4f}")
        assert errors[0] <= 1.5 * errors[1]
