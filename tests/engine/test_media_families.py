"""Every family that sees or hears, against transformers, from the files' bytes to the logits."""

import numpy as np
import pytest

from tests.support import engine
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import TOLERANCE, generate, tokens_of
from tests.support.media import (
    CASES,
    assert_media_matches,
    data_url,
    first_logprobs,
    media_engine,
    media_prompt,
    plain_tokens,
)
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow
TEXT = "Here is the first:\n{}\nand {}. How do these two differ from each other?"


@pytest.mark.parametrize("name", [x for x in CASES if CASES[x].is_sampled or IS_EXHAUSTIVE])
def test_a_family_equals_transformers(name, tmp_path):
    family, modality, make_files, keywords, _ = CASES[name]
    model, (first, second, other) = save_media_model(family, tmp_path), make_files()
    prompt = media_prompt(model, TEXT, first, second, modality=modality)
    changed = media_prompt(model, TEXT, other, second, modality=modality)
    with media_engine(model, **keywords) as llm:
        # The same text with another item, in the same steps and then from the cache.
        prompts = [prompt, changed]
        for _ in range(2):
            outputs = generate(llm, prompts, plain_tokens())
            assert_media_matches(model, prompts, outputs)
        assert all(output.num_cached_tokens for output in outputs)
        assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
        assert np.abs(first_logprobs(outputs[0]) - first_logprobs(outputs[1])).max() > 3 * TOLERANCE

        # Chunks end at each side of each item, and inside it wherever they may.
        items, spans = engine.media_places(llm, prompt)
        sides = {x for item in items for x in item}
        cuts = sides | {x for start, end in items for x in (start + 1, start + 2, end - 1)}
        llm.reset_prefix_cache()
        with engine.cutting_chunks_at(llm, cuts) as ends:
            outputs = generate(llm, [prompt], plain_tokens(prompt_logprobs=2))
        assert_media_matches(model, [prompt], outputs)
        inside = {x for start, end in spans for x in range(start + 1, end)}
        assert cuts - inside <= set(ends)
        assert not inside & set(ends)

        # A prompt of tokens gets the same ones as its text.
        short = model.processor.tokenizer.encode(prompt["prompt"], add_special_tokens=False)
        for token_ids in (short, outputs[0].prompt_token_ids):
            own = {"prompt_token_ids": token_ids, "multi_modal_data": prompt["multi_modal_data"]}
            assert tokens_of(generate(llm, own, plain_tokens())) == tokens_of(outputs)
            assert engine.media_places(llm, own) == (items, spans)

        url = {"url": data_url(first)}
        parts = [{"type": f"{modality}_url", f"{modality}_url": url}, "What is this?"]
        [answer] = llm.chat([{"role": "user", "content": parts}], plain_tokens(), use_tqdm=False)
        parts = [{"type": modality}, {"type": "text", "text": "What is this?"}]
        text = model.processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        assert answer.prompt == text
        prompt = {"prompt": text, "multi_modal_data": {modality: [first]}}
        assert_media_matches(model, [prompt], [answer])
        engine.assert_nothing_held(llm)
