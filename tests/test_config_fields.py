"""Config fields that are applied, rather than refused, against transformers."""

from functools import partial

import numpy as np

from tests.families import VARIANTS, make_reference, make_variant
from tests.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)


def test_mambas_time_step_limits(tmp_path):
    reference = make_reference(
        "nemotron_h", **VARIANTS["nemotron_h"][1], time_step_limit=[0.4, 0.9]
    )
    reference.save_pretrained(tmp_path)
    oracle, ids = partial(reference_logprobs, reference), list(range(20))
    assert np.abs(oracle(ids) - reference_logprobs(make_variant("nemotron_h"), ids)).max() > 0.1
    with small_engine(tmp_path) as llm:
        assert_matches(generate(llm, random_prompts(5, 41), greedy(4, prompt_logprobs=1)), oracle)
