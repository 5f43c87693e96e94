"""The towers and processors of Gemma 4, Mistral 3 and Llama 4, against transformers'."""

import json
from functools import cache

import numpy as np
import pytest

from jaxllm.errors import InvalidArgumentError
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import llama4
from jaxllm.models.towers.layers import pixel_values
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.pictures import picture, picture_file
from tests.support.seeing_more import SEEING
from tests.support.towers import assert_tower_matches, load_tower, save_media_model

FILES = [picture_file(61, 45), picture_file(19, 70, format="JPEG"), picture_file(9, 9)]
OPTIONS = [
    ("gemma4", {"max_soft_tokens": 140}),
    ("gemma4_unified", {"max_soft_tokens": 280}),
    ("mistral3", {"size": {"longest_edge": 100}}),
    ("llama4", {"max_patches": 1}),
    ("llama4", {"max_patches": 16, "resize_to_max_canvas": True}),
]
PLAIN = [(name, {}) for name in SEEING]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_media_model(SEEING[name], tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def processor_of(model_of):
    return cache(lambda name: load_tower(model_of(name).folder)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), PLAIN + OPTIONS * IS_EXHAUSTIVE, ids=str)
def test_rows_match_transformers(model_of, name, options):
    assert_tower_matches(model_of(name), FILES, options)


def our_patches(name, prepared):
    """In the order of transformers' own, which is row by row."""
    if name == "llama4":
        tiles = [llama4.pixel_values(crop.arrays) for crop in prepared.crops]
        return np.concatenate(tiles).reshape(-1, 3, 16).swapaxes(1, 2)
    [crop] = prepared.crops
    return np.asarray(pixel_values(crop.arrays))[np.lexsort(crop.arrays["places"].T[::-1])]


def their_patches(inputs):
    pixels = inputs["pixel_values"].numpy()
    if "image_position_ids" in inputs:
        return pixels[(inputs["image_position_ids"].numpy() >= 0).all(-1)]
    count, _, height, width = pixels.shape
    return pixels.reshape(count, 3, height // 4, 4, width // 4, 4).transpose(0, 2, 4, 3, 5, 1)


@pytest.mark.parametrize(("name", "options"), [PLAIN[0], PLAIN[3], PLAIN[5], *OPTIONS], ids=str)
def test_any_shape_gives_transformers_ids_and_pixels(model_of, processor_of, name, options):
    processor, theirs = processor_of(name).with_options(options), model_of(name).processor
    random = np.exp(np.random.default_rng(0).uniform(2, 5, (300 if IS_EXHAUSTIVE else 12, 2)))
    # Gemma 4 makes a strip of the thinnest, and Mistral 3 has nothing to shrink them to.
    thin = [(1, 44), (44, 1)] if name == "mistral3" else [(2, 900), (900, 2)]
    for size in [(1, 1), (16, 16), (32, 16), *thin, *random.astype(int).tolist()]:
        image, keywords = picture(*size), {"add_special_tokens": False, "return_tensors": "pt"}
        inputs = theirs(text=[processor.placeholder], images=[[image]], **options, **keywords)
        prepared = processor.prepare(image)
        ids = theirs.tokenizer.encode(prepared.text, add_special_tokens=False)
        assert ids == inputs["input_ids"][0].tolist(), size
        assert prepared.text.count(processor.row_token) == prepared.num_rows
        ours, expected = our_patches(name, prepared).ravel(), their_patches(inputs).ravel()
        np.testing.assert_allclose(ours, expected, atol=1e-5, err_msg=str(size))


def test_mistral3_keeps_a_row_of_a_picture_that_would_shrink_to_none(processor_of):
    assert processor_of("mistral3").prepare(picture(500, 1)).text == "[IMG]" * 6 + "[IMG_END]"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gemma4", True), ("gemma4-small", False), ("gemma4_unified", True), ("llama4", False)],
)
def test_only_the_larger_gemmas_see_a_picture_both_ways(model_of, name, expected):
    assert load_tower(model_of(name).folder)[0].is_bidirectional == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gemma4", {"max_soft_tokens": 100}, "must be one of 70, 140, 280, 560, 1120, got 100"),
        ("gemma4", {"max_soft_tokens": "280"}, "max_soft_tokens must be an integer"),
        ("mistral3", {"size": {"longest_edge": 101}}, "longest_edge must be .* 1 to 100"),
        ("mistral3", {"size": {"height": 9, "width": 9}}, "an object with longest_edge"),
        ("llama4", {"max_patches": 10**9}, "max_patches must be .* 1 to 64"),
        ("llama4", {"resize_to_max_canvas": "no"}, "resize_to_max_canvas must be True or"),
    ],
)
def test_a_bad_option_is_refused(processor_of, name, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        processor_of(name).with_options(options)


@pytest.mark.parametrize(
    ("name", "wrapper", "vision", "message"),
    [
        ("gemma4", {}, {"num_key_value_heads": 2}, "num_key_value_heads must be"),
        ("gemma4", {}, {"head_dim": 10}, "head must be a multiple of 4"),
        ("gemma4", {}, {"position_embedding_size": 64}, "position_embedding_size must be"),
        ("gemma4", {}, {"rope_parameters": {"rope_type": "yarn"}}, "rope_type must be one of"),
        ("mistral3", {"vision_feature_layer": [-2, -1]}, {}, "vision_feature_layer must be -1"),
        ("llama4", {}, {"pixel_shuffle_ratio": 0.3}, "pixel_shuffle_ratio must be 1 over"),
        ("llama4", {}, {"image_size": 32}, "size must be the tower's image_size, 32"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(model_of, name, wrapper, vision, message):
    model = model_of(name)
    fields = json.loads((model.folder / "config.json").read_text()) | wrapper
    fields["vision_config"] |= vision
    spec, settings = find_family(config := HFConfig(fields)).towers[0], model.processor.to_dict()
    with pytest.raises(InvalidArgumentError, match=message):
        spec.build(config, "float32"), spec.read_processor(config, lambda _: settings)
