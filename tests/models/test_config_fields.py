"""Config fields that are applied, rather than refused, against transformers."""

from functools import partial

import numpy as np
import pytest

from tests.support.families import FULL, SLIDING, VARIANTS, make_reference, make_variant
from tests.support.helpers import (
    assert_matches,
    assert_same_logits,
    edit_json,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)


@pytest.mark.slow
def test_mambas_time_step_limits(tmp_path):
    reference = make_reference(
        "nemotron_h", **VARIANTS["nemotron_h"][1], time_step_limit=[0.4, 0.9]
    )
    reference.save_pretrained(tmp_path)
    oracle, ids = partial(reference_logprobs, reference), list(range(20))
    assert np.abs(oracle(ids) - reference_logprobs(make_variant("nemotron_h"), ids)).max() > 0.1
    with small_engine(tmp_path) as llm:
        assert_matches(generate(llm, random_prompts(5, 41), greedy(4, prompt_logprobs=1)), oracle)


_YARN = {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 64}
CHANGES = {
    "expert groups": ("nemotron_h", {"n_group": 3, "topk_group": 1}),
    "gelu by another name": ("gemma3", {"hidden_activation": "gelu_new"}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "yarn as Qwen2.5 advises": ("qwen2", {"rope_scaling": _YARN | {"factor": 4.0}}),
    "yarn without a factor": ("llama", {"rope_parameters": _YARN}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_logits_match_transformers(name, tmp_path):
    variant, changes = CHANGES[name]
    reference = make_reference(VARIANTS[variant][0], **VARIANTS[variant][1] | changes)
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)


def test_a_mistral_with_layer_types_is_what_transformers_makes_of_it(tmp_path):
    reference = make_reference("ministral", layer_types=[FULL, SLIDING], sliding_window=19)
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    assert_same_logits(tmp_path, reference)
