"""Pictures and sounds through the whole engine, on the kernels."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from jaxllm import LLM, SamplingParams
from tests.support.engine import backend_of, only_buckets, poison_state, without_kernels
from tests.support.hearing import GEMMA4_HEARING, three_sounds
from tests.support.helpers import generate
from tests.support.invariance import bits_of
from tests.support.media import (
    media_engine,
    media_logprobs,
    media_prompt,
    plain_tokens,
    reference_inputs,
)
from tests.support.pictures import picture_file
from tests.support.seeing import GEMMA3, QWEN3_5
from tests.support.smolvlm import MODEL, QUESTIONS, asking
from tests.support.towers import save_media_model

pytestmark = pytest.mark.gpu

_TEXT = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 512}
_TOWER = {"hidden_size": 576, "intermediate_size": 1024}  # in heads of 72, as the real ones have
_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_GEMMA4 = {"head_dim": 128, "global_head_dim": 256, "vocab_size_per_layer_input": 512}


def _gemma_processor(tokenizer):
    images = transformers.Gemma3ImageProcessorPil(size={"height": 80, "width": 80})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=100)


def _widened(family, tower, text, **fields):
    vision = family.fields["vision_config"] | _TOWER | tower
    return replace(family, fields={"vision_config": vision, **fields}, text_fields=_TEXT | text)


WIDE = {
    "qwen3_5": _widened(
        QWEN3_5,
        {"num_heads": 8, "out_hidden_size": 512},
        _DELTA | {"head_dim": 256, "rope_parameters": _MROPE | {"mrope_section": [11, 11, 10]}},
    ),
    # A picture is longer than a page and than the window.
    "gemma3": _widened(
        replace(GEMMA3, make_processor=_gemma_processor),
        {"num_attention_heads": 8, "image_size": 80},
        {"head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 80},
        mm_tokens_per_image=100,
    ),
    "gemma4-audio": replace(GEMMA4_HEARING, text_fields=_TEXT | _GEMMA4),
}


def _files(name):
    if name.endswith("-audio"):
        return "audio", three_sounds()
    return "image", [picture_file(96, 88), picture_file(80, 72), picture_file(96, 88, seed=1)]


def test_smolvlm_answers_sensibly_before_and_after_a_sleep():
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**28}
    chats = [asking(question, file) for question, file, _ in QUESTIONS]
    params = SamplingParams(temperature=0, max_tokens=16)
    with LLM(MODEL, max_model_len=2048, use_tqdm_on_load=False, **sizes) as llm:
        assert backend_of(llm).mosaic
        outputs = llm.chat(chats, params, use_tqdm=False)
        llm.sleep(1)
        llm.wake_up()
        outputs += llm.chat(chats, params, use_tqdm=False)
    texts = [output.outputs[0].text for output in outputs]
    print(texts)
    assert all(word in text.lower() for text, (*_, word) in zip(texts, QUESTIONS * 2, strict=True))


@pytest.mark.parametrize("name", WIDE)
def test_the_kernels_are_as_close_to_float32_as_their_twins(name, tmp_path):
    model = save_media_model(WIDE[name], tmp_path)
    for tensor in model.reference.parameters():  # as the engines read them
        tensor.data = tensor.data.to(torch.bfloat16).float()
    text, (modality, files) = "." * 40 + "{} and {}" + "Which is which? " * 4, _files(name)
    prompt = media_prompt(model, text, *files[:2], modality=modality)
    inputs, errors = reference_inputs(model, prompt), []
    keywords = {"dtype": "bfloat16", "max_num_seqs": 1, "max_num_batched_tokens": 128}
    for has_kernels in (True, False):
        with nullcontext() if has_kernels else without_kernels():
            llm = media_engine(model, kv_cache_memory_bytes=2**27, **keywords)
        with llm:
            assert backend_of(llm).mosaic == has_kernels
            poison_state(llm)
            [output] = generate(llm, prompt, plain_tokens(32, logprobs=20, prompt_logprobs=20))
        [sample], length = output.outputs, len(output.prompt_token_ids)
        truth = media_logprobs(model, inputs, output.prompt_token_ids + sample.token_ids)
        rows = enumerate(output.prompt_logprobs[1:] + sample.logprobs)
        squares = [
            np.mean([(x.logprob - truth[i, k]) ** 2 for k, x in row.items()]) for i, row in rows
        ]
        errors.append([np.sqrt(np.mean(x)) for x in np.split(squares, [length - 1])])
    for phase, ours, twins in zip(("prefill", "decode"), *errors, strict=True):
        print(f"{name} {phase}: rms error {ours:.4f}, the twins' {twins:.4f}")
        assert ours <= 1.5 * twins < 0.15


@pytest.mark.parametrize("name", WIDE)
def test_batch_invariance_covers_media(name, tmp_path):
    model, (modality, files) = save_media_model(WIDE[name], tmp_path), _files(name)
    prompts = [media_prompt(model, "Here is {}. What is it?", x, modality=modality) for x in files]
    params = plain_tokens(16, logprobs=0, prompt_logprobs=0)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**27}
    with media_engine(model, dtype="bfloat16", batch_invariant=True, **sizes) as llm:
        assert backend_of(llm).mosaic
        with only_buckets(llm, [1], [128, 256]):
            alone = [generate(llm, prompt, params)[0] for prompt in prompts]
        llm.sleep(1)  # which drops the towers' rows
        llm.wake_up()
        with only_buckets(llm, [4], [256]):
            together = generate(llm, prompts[::-1], params)[::-1]
    for first, second in zip(alone, together, strict=True):
        assert (bits_of(first), first.prompt_logprobs) == (bits_of(second), second.prompt_logprobs)
