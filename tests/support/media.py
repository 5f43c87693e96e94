"""Prompts with images and audio, and transformers' log-probabilities for them."""

import base64
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxllm.media.decoding import decode_audio
from tests.support.hearing import HEARING, three_sounds
from tests.support.helpers import assert_matches, greedy, small_engine
from tests.support.pictures import open_picture, picture_file
from tests.support.seeing import SEEING
from tests.support.towers import MediaFamily


def three_pictures():
    """The last is as large as the first."""
    return [picture_file(56, 40), picture_file(20, 37), picture_file(56, 40, seed=1)]


class MediaCase(NamedTuple):
    family: MediaFamily
    modality: str = "image"
    make_files: Callable[[], list[bytes]] = three_pictures
    keywords: Mapping[str, Any] = MappingProxyType({})  # of the engine
    is_sampled: bool = True  # whether CI runs it


# Each runs in `tests/engine/test_media_families.py`.
CASES = {
    # CI runs these with a picture beside the sound, in `tests/engine/test_picture_and_sound.py`.
    **{f"{k}-audio": MediaCase(x, "audio", three_sounds, {}, False) for k, x in HEARING.items()},
    "nemotron_omni": MediaCase(HEARING["nemotron_omni"], is_sampled=False),
    "idefics3": MediaCase(SEEING["idefics3"], is_sampled=False),
    "smolvlm": MediaCase(SEEING["smolvlm"], is_sampled=False),
    "qwen3_5": MediaCase(SEEING["qwen3_5"]),
    "qwen3_5_moe": MediaCase(SEEING["qwen3_5_moe"], is_sampled=False),
    "gemma3": MediaCase(SEEING["gemma3"]),
    "gemma4": MediaCase(SEEING["gemma4"], keywords={"max_num_batched_tokens": 80}),
    "gemma4-small": MediaCase(SEEING["gemma4-small"], is_sampled=False),
    "gemma4_unified": MediaCase(
        SEEING["gemma4_unified"], keywords={"max_num_batched_tokens": 80}, is_sampled=False
    ),
    "mistral3": MediaCase(SEEING["mistral3"], is_sampled=False),
    "ministral3": MediaCase(SEEING["ministral3"], is_sampled=False),
    "llama4": MediaCase(SEEING["llama4"]),
}


def media_engine(model, **keywords):
    """Its steps of 16 tokens have one bucket."""
    sizes = {"max_num_batched_tokens": 16, "max_num_seqs": 2}
    return small_engine(model.folder, **sizes | keywords)


def plain_tokens(max_tokens=4, **fields):
    """transformers would take a sampled placeholder for one more item."""
    return greedy(max_tokens, allowed_token_ids=list(range(1, 257)), **fields)


def data_url(file):
    return "data:application/octet-stream;base64," + base64.b64encode(file).decode()


def media_prompt(model, text, *files, modality="image"):
    """Each `{}` in the text is a file."""
    text = text.format(*[model.written[modality]] * len(files))
    return {"prompt": text, "multi_modal_data": {modality: list(files)}}


def reference_inputs(model, prompt, **options):
    data, media = prompt.get("multi_modal_data", {}), {}
    if files := data.get("image"):
        media["images"] = [list(map(open_picture, files))]
    if files := data.get("audio"):
        rate = model.processor.feature_extractor.sampling_rate
        media["audio"] = [decode_audio(file, rate) for file in files]
    options = {"add_special_tokens": False} | options | prompt.get("mm_processor_kwargs", {})
    return dict(model.processor(text=[prompt["prompt"]], **media, **options, return_tensors="pt"))


def media_logprobs(model, inputs, token_ids):
    """`token_ids` must go on from the prompt of `inputs`."""
    length = inputs["input_ids"].shape[1]
    assert token_ids[:length] == inputs["input_ids"][0].tolist()
    longer = {"input_ids": torch.tensor([token_ids])}
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        sizes, value = (0, len(token_ids) - length), int(name == "attention_mask")
        longer[name] = torch.nn.functional.pad(inputs[name], sizes, value=value)
    with torch.no_grad():
        logits = model.reference(**inputs | longer, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).numpy()


def assert_media_matches(model, prompts, outputs):
    """Each output's tokens and log-probabilities, from the files' bytes on."""
    for prompt, output in zip(prompts, outputs, strict=True):
        inputs = reference_inputs(model, prompt)
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert_matches([output], lambda ids, x=inputs: media_logprobs(model, x, ids), False)


def first_logprobs(output):
    return np.array(sorted(x.logprob for x in output.outputs[0].logprobs[0].values()))
