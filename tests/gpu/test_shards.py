"""The first of four devices' part of a model, alone on one GPU: its kernels against their twins.

Its sums lack the other devices' shares, which changes the values but no shape.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.engine import core
from jaxllm.models.splitting import split_model
from tests.support.engine import idle_parts_of
from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.real_widths import cut_down_config

pytestmark = pytest.mark.gpu

OPTIONS = {"load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": 128}


def chosen_logprobs(token_ids, rows):
    return np.array([row[id_].logprob for id_, row in zip(token_ids, rows, strict=True)])


@pytest.mark.parametrize("family", ["qwen3_next-quantized", "gpt_oss-quantized", "nemotron_h"])
def test_a_shards_kernels_are_as_close_to_float32_as_the_twins(family, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(cut_down_config(family)))
    monkeypatch.setattr(core, "split_model", lambda model, _: split_model(model, 4))
    monkeypatch.setattr(jax.lax, "all_gather", lambda x, *_, **__: jnp.tile(x, 4))
    with small_engine(tmp_path, dtype="bfloat16", **OPTIONS) as llm:
        assert idle_parts_of(llm).backend.mosaic
        [output] = generate(llm, random_prompts(200), greedy(200, logprobs=0, prompt_logprobs=0))
    token_ids = output.prompt_token_ids + output.outputs[0].token_ids
    ours = chosen_logprobs(token_ids[1:], output.prompt_logprobs[1:] + output.outputs[0].logprobs)

    def on_twins(dtype):
        with small_engine(tmp_path, dtype=dtype, **OPTIONS) as llm:
            [scored] = generate(llm, {"prompt_token_ids": token_ids}, greedy(1, prompt_logprobs=0))
        return chosen_logprobs(token_ids[1:], scored.prompt_logprobs[1:])

    monkeypatch.setattr(core, "kernel_obstacle", lambda _: "the twins are wanted")
    truth, twins = on_twins("float32"), on_twins("bfloat16")
    for phase in (slice(None, 200), slice(200, None)):
        errors = [np.median(np.abs(x - truth)[phase]) for x in (ours, twins)]
        print(f"{family}: median error {errors[0]:.4f}, the twins' {errors[1]:.4f}")
        assert errors[0] <= 1.5 * errors[1]
