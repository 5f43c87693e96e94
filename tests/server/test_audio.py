"""Sounds in each form that OpenAI's protocols and vLLM have for them, against transformers."""

import base64

import pytest

from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.hearing import HEARING, three_sounds
from tests.support.helpers import TOLERANCE
from tests.support.media import data_url, media_logprobs, media_prompt, reference_inputs
from tests.support.servers import server_thread
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", HEARING if IS_EXHAUSTIVE else ["gemma4_unified"])
def test_every_form_of_a_sound_gives_the_same_prompt(name, tmp_path):
    model, sound = save_media_model(HEARING[name], tmp_path), three_sounds()[0]
    prompt = media_prompt(model, "<s>[user]Hear this: {}\n[assistant]", sound, modality="audio")
    ids = (inputs := reference_inputs(model, prompt))["input_ids"][0].tolist()
    inline = {"data": base64.b64encode(sound).decode(), "format": "wav"}
    parts = [
        {"type": "input_audio", "input_audio": inline},
        {"type": "audio_url", "audio_url": {"url": data_url(sound)}},
    ]
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "limit_mm_per_prompt": {"image": 0}}
    with server_thread({"m": tmp_path}, 2**60, options) as server:
        for part in parts:
            messages = [
                {"role": "user", "content": [{"type": "text", "text": "Hear this: "}, part]}
            ]
            reply = server.client.chat.completions.create(
                model="m", messages=messages, max_tokens=1, temperature=0, logprobs=True
            )
            [entry], best = (
                reply.choices[0].logprobs.content,
                media_logprobs(model, inputs, ids)[-1],
            )
            assert entry.logprob == pytest.approx(best.max(), abs=TOLERANCE)
            assert reply.usage.prompt_tokens == len(ids)
        content = [{"type": "input_text", "text": "Hear this: "}, parts[0]]
        usage = server.client.responses.create(
            model="m", input=[{"role": "user", "content": content}], max_output_tokens=1
        ).usage
        assert usage.input_tokens == len(ids)
        assert usage.input_tokens_details.cached_tokens == (len(ids) - 1) // 16 * 16 > 0
