"""Images beside the engine's other features, on a hybrid with M-RoPE."""

import asyncio
import re
import threading
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from jaxllm import AsyncLLM, InvalidArgumentError
from jaxllm.engine.planning import memory
from jaxllm.errors import PromptTooLongError
from tests.support import engine
from tests.support.helpers import TOLERANCE, collect, generate, tokens_of
from tests.support.media import (
    assert_media_matches,
    data_url,
    media_engine,
    media_logprobs,
    media_prompt,
    plain_tokens,
    reference_inputs,
    three_pictures,
)
from tests.support.pictures import open_picture, picture_file
from tests.support.seeing import QWEN3_5
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow

FIRST, SECOND, OTHER = three_pictures()
PAD, QUESTION = "<|image_pad|>", " What does it show, and where might it have been taken?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_media_model(QWEN3_5, tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def programs():
    return {}


@pytest.fixture
def start(model, programs):
    """Engines of one shape, which share their programs."""
    engines = []

    def start(**keywords):
        engines.append(media_engine(model, **keywords))
        engine.share_programs(engines[-1], programs)
        return engines[-1]

    yield start
    for own in engines:
        engine.assert_nothing_held(own)
        engine.share_programs(own, {})
        own.close()


@pytest.fixture
def llm(start):
    return start(limit_mm_per_prompt={"image": 20})


def check(llm, model, *prompts, **fields):
    outputs = generate(llm, prompts, plain_tokens(**fields))
    assert_media_matches(model, prompts, outputs)
    return outputs


def ask(llm, *content, role="user", **keywords):
    messages = [{"role": role, "content": list(content)}]
    return llm.chat(messages, plain_tokens(), use_tqdm=False, **keywords)[0]


def image_url(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def test_every_form_of_a_picture_and_of_a_prompt_gives_one_result(llm, model):
    prompt, image = media_prompt(model, "See {}" + QUESTION, FIRST), open_picture(FIRST)
    [expected] = check(llm, model, prompt)
    short = model.processor.tokenizer.encode(prompt["prompt"])
    texts = [{"prompt": prompt["prompt"]}, {"prompt_token_ids": short}]
    texts += [{"prompt_token_ids": expected.prompt_token_ids}]
    images = [image, [np.asarray(image)], np.asarray(image)[None], data_url(FIRST)]
    prompts = [text | {"multi_modal_data": {"image": x}} for text in texts for x in images]
    with engine.encoded_crops(llm) as counts:
        outputs = generate(llm, prompts, plain_tokens())
    assert not any(counts)
    assert all(x.prompt_token_ids == expected.prompt_token_ids for x in outputs)
    assert tokens_of(outputs) == tokens_of([expected]) * len(prompts)

    parts = [
        *(image_url(FIRST), {"image_url": data_url(FIRST)}),
        {"type": "input_image", "image_url": data_url(FIRST), "detail": "auto"},
        *({"type": "image_pil", "image_pil": image}, {"type": "image", "image": image}),
    ]
    first, *others = (ask(llm, part, QUESTION) for part in parts)
    assert all(x.outputs[0].token_ids == first.outputs[0].token_ids for x in others)
    assert all(x.num_cached_tokens for x in others)


def test_neither_a_uuid_nor_other_options_nor_a_salt_give_a_wrong_hit(llm, model, start):
    uuids, smaller = (
        {"multi_modal_uuids": {"image": ["one"]}},
        {"size": {"shortest_edge": 256, "longest_edge": 1024}},
    )
    first, other = (media_prompt(model, "{}" + QUESTION, x) | uuids for x in (FIRST, OTHER))
    resized = first | {"mm_processor_kwargs": smaller}
    for prompt in (first, other, resized, first | {"cache_salt": "mine"}):
        with engine.encoded_crops(llm) as counts:
            [output] = check(llm, model, prompt)
        assert (sum(counts), output.num_cached_tokens) == (1, 0)
    [by_default] = generate(start(mm_processor_kwargs=smaller), first, plain_tokens())
    assert_media_matches(model, [resized], [by_default])


def test_a_history_of_pictures_is_decoded_and_encoded_once(llm, model):
    """They outgrow the cache of encoder outputs, so only the prefix hit spares the early ones."""
    files = [picture_file(48, 48, seed) for seed in range(6)]
    with (
        engine.with_media_blocks(llm, 3),
        engine.decoded_images() as decoded,
        engine.encoded_crops(llm) as counts,
    ):
        for count in range(1, 1 + len(files)):
            prompt = media_prompt(model, ("{}" + "." * 34) * count, *files[:count])
            outputs = generate(llm, prompt, plain_tokens())
    assert len(decoded) == sum(counts) == len(files)
    assert_media_matches(model, [prompt], outputs)


def test_the_cache_of_prepared_items_is_bounded(start, model):
    llm = start(mm_processor_cache_gb=2.5 * 48 * 48 * 3 / 2**30)
    prompts = [media_prompt(model, "{}", picture_file(48, 48, seed)) for seed in range(3)]
    with engine.decoded_images() as decoded:
        for index in (0, 1, 0, 2, 0, 1):
            engine.media_places(llm, prompts[index])
    assert len(decoded) == 4


def test_items_longer_than_a_step_and_more_than_the_encoder_cache_holds(llm, model):
    large = [picture_file(96, 96, seed) for seed in range(3)]
    small = [picture_file(16, 16, seed) for seed in range(14)]
    prompts = [media_prompt(model, "{}" * len(x), *x) for x in (large, small, large[::-1])]
    with engine.with_media_blocks(llm, 9):  # one large picture fills it
        check(llm, model, *prompts)


def test_samples_with_penalties_and_prompt_logprobs_are_preempted(llm, model):
    prompts = [media_prompt(model, "{} Why?", file) for file in (FIRST, OTHER)]
    fields = {"max_tokens": 24, "repetition_penalty": 1.3, "n": 2, "temperature": 1, "seed": 1}
    with engine.squeezed(llm):
        outputs = check(llm, model, *prompts, **fields, prompt_logprobs=1)
    assert tokens_of(generate(llm, prompts, plain_tokens(**fields))) == tokens_of(outputs)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("num_steps", [1, 6], ids=["inside the picture", "while decoding"])
def test_a_request_is_kept_through_a_sleep(llm, model, level, num_steps):
    prompts, handle = [media_prompt(model, "See {} Why?", FIRST)], engine.handle_of(llm)
    changes = partial(handle.sleep, level, "keep"), partial(handle.wake_up, None)
    with engine.interrupted(llm, prompts, plain_tokens(12), num_steps, *changes) as (outputs, *_):
        assert_media_matches(model, prompts, outputs.result())


def test_an_update_of_the_tower_alone_drops_pages_and_encoder_outputs(llm, model, tmp_path):
    prompt = media_prompt(model, "{}" + QUESTION, FIRST)
    check(llm, model, prompt)
    trained = save_media_model(QWEN3_5, tmp_path, seed=1)
    trained.reference.load_state_dict(
        {k: x for k, x in model.reference.state_dict().items() if "visual" not in k}, strict=False
    )
    llm.update_weights({k: x for k, x in trained.reference.state_dict().items() if "visual" in k})
    check(llm, trained, prompt)


def test_a_lost_tower_ends_only_the_requests_that_need_it(llm, model):
    tensors, text = model.reference.state_dict(), {"prompt": QUESTION}
    prompt, handle = media_prompt(model, "{}", FIRST), engine.handle_of(llm)
    changes = (
        partial(handle.sleep, 2, "keep"),
        lambda: engine.on_engine_thread(llm, partial(engine.forget_files, llm)),
        partial(handle.wake_up, None),
    )
    changes = (partial(handle.pause, "keep", True), *changes)
    with engine.interrupted(llm, [prompt, text], plain_tokens(), 1, *changes) as (outputs, *done):
        done[-1].result()
        llm.update_weights({k: x for k, x in tensors.items() if "visual" not in k})
        llm.resume_generation()
        lost, kept = outputs.result()
    assert lost.outputs[0].finish_reason == "error"
    assert "image tower" in lost.outputs[0].stop_reason
    assert_media_matches(model, [text], [kept])
    with pytest.raises(InvalidArgumentError, match="image tower"):
        generate(llm, prompt)
    llm.update_weights({k: x for k, x in tensors.items() if "visual" in k})
    check(llm, model, prompt)


def test_a_tower_that_gives_nan_fails_only_its_request(llm, model):
    name, bias = next(x for x in model.reference.state_dict().items() if "merger.norm.bias" in x[0])
    llm.update_weights({name: bias * torch.nan})
    text = {"prompt": "Why?"}
    kept, lost = generate(llm, [text, media_prompt(model, "{}", SECOND)], plain_tokens(12))
    assert "non-finite" in lost.outputs[0].stop_reason
    assert_media_matches(model, [text], [kept])


def test_a_crop_that_costs_many_steps_may_take_as_long(start, model):
    llm, prompt = start(step_timeout=2), media_prompt(model, "{}", picture_file(96, 96))
    owner, name = engine.program_runner(llm)
    run = getattr(owner, name)

    def slowly(program, *bucket, **inputs):
        time.sleep(2.5 * program.startswith("encode"))
        return run(program, *bucket, **inputs)

    with mock.patch.object(owner, name, slowly):
        check(llm, model, prompt)


def test_an_embedding_of_a_picture(llm, model):
    prompt = media_prompt(model, "{}" + QUESTION, FIRST)
    [output] = llm.embed(prompt, use_tqdm=False)
    with torch.no_grad():
        hidden = model.reference.model(**reference_inputs(model, prompt)).last_hidden_state[0, -1]
    np.testing.assert_allclose(output.outputs.embedding, hidden / hidden.norm(), atol=TOLERANCE)


def test_a_chat_that_is_cut_short_keeps_its_picture_or_is_refused(llm):
    """As the server cuts it for `truncate_prompt_tokens`."""
    inputs = engine.handle_of(llm).inputs
    [prompt] = inputs.chat_prompts([{"role": "user", "content": [image_url(FIRST), QUESTION]}])
    token_ids = prompt["prompt_token_ids"]
    assert generate(llm, prompt | {"prompt_token_ids": token_ids[:-9]})[0].finished
    for kept in (token_ids[1:], token_ids[:20]):
        with pytest.raises(InvalidArgumentError, match="would cut its images"):
            generate(llm, prompt | {"prompt_token_ids": kept})


def test_a_typed_placeholder_takes_no_picture(llm, model):
    typed = f"What does {PAD} mean?"
    for role in ("user", "tool"):
        output = ask(llm, typed, image_url(FIRST), typed, role=role)
        assert output.prompt.count(PAD) == 3
        pad_id = model.processor.tokenizer.convert_tokens_to_ids(PAD)
        assert output.prompt_token_ids.count(pad_id) == 2 + 7 * 5
    # transformers cannot keep one as text, so it gets another token with the same embedding.
    table = model.reference.get_input_embeddings().weight
    stand_in = model.processor.tokenizer.convert_tokens_to_ids("<s>")
    output = ask(llm, typed, image_url(FIRST))
    text = output.prompt.replace(typed, typed.replace(PAD, "<s>"))
    inputs = reference_inputs(model, {"prompt": text, "multi_modal_data": {"image": [FIRST]}})
    token_ids, embedded = inputs["input_ids"][0].tolist(), table[output.prompt_token_ids][None]
    assert token_ids.count(stand_in) == 2
    hook = model.reference.get_input_embeddings().register_forward_hook(lambda *_: embedded)
    with hook:
        expected = media_logprobs(model, inputs, token_ids)[-1]
    for token_id, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token_id], abs=TOLERANCE)


def test_bad_media_are_refused_by_name_and_the_engine_goes_on(llm, model):
    good = media_prompt(model, "{}", FIRST)

    def with_data(text=PAD, **data):
        return {"prompt": text, "multi_modal_data": data}

    prompts = {
        "has 2 of the placeholder <|image_pad|>": with_data(PAD * 2, image=FIRST),
        "has 0 of the placeholder": {"prompt_token_ids": [5], "multi_modal_data": {"image": FIRST}},
        "image 2: the image is damaged": with_data(PAD * 2, image=[FIRST, OTHER[:-500]]),
        "at most 20 image": with_data(PAD * 21, image=[FIRST] * 21),
        "video is not supported": with_data(video=np.zeros((2, 8, 8, 3))),
        "image_embeds is not supported": with_data(image={"image_embeds": np.zeros((4, 48))}),
        "takes no audio": with_data(audio=(np.zeros(800), 8000)),
        "a uuid cannot stand for it": with_data(image=[None]),
        "each key of multi_modal_data": with_data(picture=FIRST),
        "multi_modal_data must be a dict": good | {"multi_modal_data": [FIRST]},
        "'fps' in mm_processor_kwargs": good | {"mm_processor_kwargs": {"fps": 2}},
        "in no folder of allowed_local_media_path": with_data(image=model.folder.as_uri()),
    }
    for message, prompt in prompts.items():
        with pytest.raises(InvalidArgumentError, match=re.escape(message)):
            generate(llm, [good, prompt])
    parts = {
        "video is not supported": {"type": "video_url", "video_url": {"url": data_url(FIRST)}},
        "image_embeds is not supported": {"type": "image_embeds", "image_embeds": "AAAA"},
        "takes no audio": {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        "needs its data in 'image_url'": {"type": "image_url", "image_url": {}},
    }
    for message, part in parts.items():
        with pytest.raises(InvalidArgumentError, match=message):
            ask(llm, part)
    with pytest.raises(PromptTooLongError):
        generate(llm, media_prompt(model, "{}" * 4, *[picture_file(96, 96)] * 4))
    check(llm, model, good)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"language_model_only": True}, "language_model_only"),
        ({"limit_mm_per_prompt": {"image": 0}}, "limit_mm_per_prompt"),
        ({"skip_tokenizer_init": True}, "skip_tokenizer_init"),
    ],
)
def test_an_engine_without_its_tower_has_nothing_of_it(model, keywords, message):
    with media_engine(model, **keywords) as llm:
        assert engine.capacity_of(llm).media is None
        assert not any("visual" in name for name in engine.held_tensors(llm))
        assert not any(name.startswith("encode") for name in engine.program_names(llm))
        with pytest.raises(InvalidArgumentError, match=f"takes no images.*{message}"):
            generate(llm, media_prompt(model, "{}", FIRST))


def test_a_tower_gives_way_to_the_cache_that_was_asked_for(model):
    with media_engine(model, language_model_only=True) as llm:
        room = engine.handle_of(llm).info.weight_bytes + 2**20 + 1
    with (
        mock.patch.object(memory, "available_host_bytes", return_value=room),
        media_engine(model, kv_cache_memory_bytes=2**20) as llm,
    ):
        assert not any("visual" in name for name in engine.held_tensors(llm))
        with pytest.raises(InvalidArgumentError, match=r"takes no images.*no room"):
            generate(llm, media_prompt(model, "{}", FIRST))


def test_a_tower_gives_way_to_the_default_context_and_says_what_would_fit(model):
    long = {"hf_overrides": {"max_position_embeddings": 2**20}, "max_model_len": None}
    with mock.patch.object(memory, "available_host_bytes", return_value=2**25):
        with media_engine(model, language_model_only=True, **long) as llm:
            length = engine.capacity_of(llm).max_model_len
        with media_engine(model, **long) as llm:
            assert engine.capacity_of(llm).max_model_len == length > 2**14
            with pytest.raises(InvalidArgumentError, match="takes no images") as refusal:
                generate(llm, media_prompt(model, "{}", FIRST))
        [offered] = map(int, re.findall(r"set max_model_len to (\d+)", str(refusal.value)))
        with media_engine(model, **long | {"max_model_len": offered}) as llm:
            assert engine.capacity_of(llm).media


def test_a_step_takes_none_of_the_towers_arrays(llm, model):
    with media_engine(model, language_model_only=True) as plain:
        counts = [engine.num_arrays_taken(x, "logits", 1) for x in (plain, llm)]
    assert counts[0] == counts[1]
    assert engine.program_digests(llm)


def test_the_event_loop_prepares_nothing(start, model):
    llm, prompt = start(engine=AsyncLLM), media_prompt(model, "{}", FIRST)

    async def main():
        chat = llm.chat([{"role": "user", "content": [image_url(OTHER)]}], plain_tokens())
        streams = llm.generate(prompt, plain_tokens()), chat
        assert not threads
        return [(await collect(stream))[-1] for stream in streams]

    with engine.decoded_images() as threads:
        outputs = asyncio.run(main())
    others = {
        threading.main_thread(),
        engine.on_engine_thread(llm, threading.current_thread).result(),
    }
    assert len(threads) == 2
    assert not others & set(threads)
    chat = {"prompt": outputs[1].prompt, "multi_modal_data": {"image": [OTHER]}}
    assert_media_matches(model, [prompt, chat], outputs)
