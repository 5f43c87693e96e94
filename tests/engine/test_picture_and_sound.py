"""Models with two towers, against transformers, with pictures and sounds in one prompt."""

import numpy as np
import pytest

from tests.support import engine
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.hearing import HEARING, three_sounds
from tests.support.helpers import TOLERANCE, generate
from tests.support.media import assert_media_matches, first_logprobs, media_engine, plain_tokens
from tests.support.pictures import picture_file
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow
TEXT = "Hear {audio}, see\n{image}{audio} and say what these have in common."
FIRST, SECOND, OTHER = three_sounds()
# This one sees a picture both ways, and so needs all of it in a step.
KEYWORDS = {name: {} for name in HEARING} | {"gemma4_unified": {"max_num_batched_tokens": 80}}


def mixed_prompt(model, first):
    data = {"audio": [first, SECOND], "image": [picture_file(56, 40)]}
    return {"prompt": TEXT.format(**model.written), "multi_modal_data": data}


@pytest.mark.parametrize("name", HEARING if IS_EXHAUSTIVE else ["gemma4", "nemotron_omni"])
def test_a_picture_between_two_sounds(name, tmp_path):
    model = save_media_model(HEARING[name], tmp_path)
    prompts = [mixed_prompt(model, sound) for sound in (FIRST, OTHER)]
    with media_engine(model, **KEYWORDS[name]) as llm:
        outputs = generate(llm, prompts, plain_tokens())
        assert_media_matches(model, prompts, outputs)
        assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
        assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[1])).max() > 3 * TOLERANCE

        sides = {side for item in engine.media_places(llm, prompts[0])[0] for side in item}
        llm.reset_prefix_cache()
        with engine.cutting_chunks_at(llm, sides) as ends:
            outputs = generate(llm, prompts[:1], plain_tokens(prompt_logprobs=2))
        assert sides <= set(ends)
        assert_media_matches(model, prompts[:1], outputs)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="other families check the engine's part in CI")
@pytest.mark.parametrize("name", HEARING)
def test_both_towers_split_sleep_and_save(name, tmp_path):
    model = save_media_model(HEARING[name], tmp_path / "model")
    prompts = [mixed_prompt(model, FIRST)]
    with media_engine(model, tensor_parallel_size=2, **KEYWORDS[name]) as llm:
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert_media_matches(model, prompts, generate(llm, prompts, plain_tokens()))
        llm.save_checkpoint(tmp_path / "saved")
    with media_engine(model._replace(folder=tmp_path / "saved"), **KEYWORDS[name]) as llm:
        assert_media_matches(model, prompts, generate(llm, prompts, plain_tokens()))
