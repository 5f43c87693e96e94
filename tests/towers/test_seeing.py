"""The towers and processors for images, against transformers'."""

import json
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.models import build_model, find_family
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import named_shapes
from jaxllm.models.splitting import split_tower
from jaxllm.models.towers import llama4
from jaxllm.models.towers.patches import pixel_values
from jaxllm.runtime.devices import AXIS
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend
from tests.kernels.common import HOPPER
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import assert_same_logits
from tests.support.pictures import picture, picture_file
from tests.support.pretend_cudnn import pretend_cudnn
from tests.support.seeing import SEEING
from tests.support.towers import (
    MediaModel,
    assert_tower_matches,
    encode,
    load_tower,
    save_media_model,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILES = [picture_file(61, 45), picture_file(19, 70, format="JPEG"), picture_file(9, 9)]
PAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 12,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
OPTIONS = [
    ("idefics3", {"size": {"longest_edge": 41}}),
    ("idefics3", {"size": {"longest_edge": 13}}),
    ("idefics3", {"do_image_splitting": False}),
    ("qwen3_5", {"size": {"shortest_edge": 900, "longest_edge": 1500}}),
    ("gemma3", PAN),
]
MORE_OPTIONS = [
    ("gemma4", {"max_soft_tokens": 140}),
    ("gemma4_unified", {"max_soft_tokens": 280}),
    ("mistral3", {"size": {"longest_edge": 100}}),
    ("llama4", {"max_patches": 1}),
    ("llama4", {"max_patches": 16, "resize_to_max_canvas": True}),
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_media_model(SEEING[name], tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def processor_of(model_of):
    return cache(lambda name: load_tower(model_of(name).folder)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [*((x, {}) for x in SEEING), *OPTIONS, *MORE_OPTIONS * IS_EXHAUSTIVE],
    ids=str,
)
def test_rows_match_transformers(model_of, name, options):
    assert_tower_matches(model_of(name), FILES, options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "smolvlm"])
def test_the_wrapper_loads_as_its_llama(model_of, name):
    assert_same_logits(*model_of(name)[:2])


@pytest.mark.slow
@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="encodes 14 tiles twice, with real weights")
def test_smolvlms_rows_match_transformers():
    reference = transformers.AutoModelForMultimodalLM.from_pretrained(SMOLVLM, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = MediaModel(SMOLVLM, reference, processor, {"image": "<image>"})
    assert_tower_matches(model, [picture_file(640, 300), picture_file(90, 700, format="JPEG")])


@pytest.mark.parametrize(("name", "options"), [("qwen3_5", {}), *OPTIONS], ids=str)
def test_pictures_of_any_shape_give_transformers_pixels(model_of, processor_of, name, options):
    processor, rng = processor_of(name).with_options(options), np.random.default_rng(0)
    # The first three are halfway between two numbers of Qwen's tokens, or as thin as can be.
    for size in [(20, 28), (1, 150), (150, 1), *np.exp(rng.uniform(0, 5, (12, 2))).astype(int)]:
        image = picture(*size)
        theirs = model_of(name).processor.image_processor(
            [[image]], **options, input_data_format="channels_last", return_tensors="np"
        )["pixel_values"]
        if name == "qwen3_5":  # the first of its two frames
            patches = theirs.reshape(-1, 3, 2, 4, 4)[:, :, 0].transpose(0, 2, 3, 1)
        else:
            count = theirs.shape[-1] // 4
            patches = theirs.reshape(-1, 3, count, 4, count, 4).transpose(0, 2, 4, 3, 5, 1)
        ours = np.concatenate([pixel_values(x.arrays) for x in processor.prepare(image).crops])
        np.testing.assert_allclose(ours, patches.reshape(-1, 48), atol=1e-5, err_msg=str(size))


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


@pytest.mark.parametrize(
    ("name", "options"),
    [*((x, {}) for x in ("gemma4", "mistral3", "llama4")), *MORE_OPTIONS],
    ids=str,
)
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


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4", "mistral3", "llama4"])
def test_a_null_option_keeps_the_models_own_setting(processor_of, name):
    processor = processor_of(name)
    assert processor.with_options(dict.fromkeys(processor.option_names)) == processor


def test_qwens_areas_have_two_spellings(processor_of):
    processor, size = processor_of("qwen3_5"), {"shortest_edge": 900, "longest_edge": 1500}
    both = processor.with_options({"min_pixels": 900, "max_pixels": 1500})
    assert processor != both == processor.with_options({"size": size})
    assert processor.with_options({"max_pixels": 1500}).min_pixels == processor.min_pixels


@pytest.mark.parametrize(
    ("name", "options", "size", "message"),
    [
        ("qwen3_5", {}, (402, 2), "402 x 2 pixels.*over 200 times"),
        ("qwen3_5", {"min_pixels": 2**31}, (9, 9), "patches, and the most is 65,536"),
        ("qwen3_5", {"max_pixels": "big"}, (9, 9), "max_pixels must be an integer"),
        ("qwen3_5", {"size": {"height": 9}}, (9, 9), "size must be an object with shortest_edge"),
        ("idefics3", {"size": 512}, (9, 9), "size must be an object with longest_edge"),
        ("idefics3", {"size": {"longest_edge": 10**6}}, (9, 9), "longest_edge must be .* 4096"),
        ("idefics3", {"do_image_splitting": "no"}, (9, 9), "do_image_splitting must be True or"),
        ("gemma3", {"pan_and_scan_max_num_crops": 99}, (9, 9), "num_crops must be .* 1 to 16"),
        (
            "gemma4",
            {"max_soft_tokens": 100},
            (9, 9),
            "must be one of 70, 140, 280, 560, 1120, got 100",
        ),
        ("gemma4", {"max_soft_tokens": "280"}, (9, 9), "max_soft_tokens must be an integer"),
        ("mistral3", {"size": {"longest_edge": 101}}, (9, 9), "longest_edge must be .* 1 to 100"),
        ("mistral3", {"size": {"height": 9, "width": 9}}, (9, 9), "an object with longest_edge"),
        ("llama4", {"max_patches": 10**9}, (9, 9), "max_patches must be .* 1 to 64"),
        ("llama4", {"resize_to_max_canvas": "no"}, (9, 9), "resize_to_max_canvas must be True or"),
    ],
)
def test_what_a_processor_cannot_take_is_refused(processor_of, name, options, size, message):
    with pytest.raises(InvalidArgumentError, match=message):
        processor_of(name).with_options(options).prepare(picture(*size))


@pytest.mark.parametrize(
    ("name", "vision", "settings", "message"),
    [
        ("qwen3_5", {"deepstack_visual_indexes": [1]}, {}, "deepstack_visual_indexes"),
        ("qwen3_5", {"out_hidden_size": 40}, {}, "out_hidden_size is 40"),
        ("qwen3_5", {"hidden_act": "mish"}, {}, "hidden_act must be one of"),
        ("qwen3_5", {}, {"image_std": [1, 0, 1]}, "image_std must be a number"),
        ("qwen3_5", {}, {"do_resize": False}, "without do_resize"),
        ("gemma3", {"num_attention_heads": 5}, {}, "hidden_size by num_attention_heads"),
        ("gemma3", {}, {"size": {"height": 24, "width": 48}}, "width is 48.*image_size is 24"),
        ("idefics3", {"image_size": 32}, {}, "max_image_size is 16"),
        ("gemma4", {"num_key_value_heads": 2}, {}, "num_key_value_heads must be"),
        ("gemma4", {"head_dim": 10}, {}, "head must be a multiple of 4"),
        ("gemma4", {"position_embedding_size": 64}, {}, "position_embedding_size must be"),
        ("gemma4", {"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type must be one of"),
        ("llama4", {"pixel_shuffle_ratio": 0.3}, {}, "pixel_shuffle_ratio must be 1 over"),
        ("llama4", {"image_size": 32}, {}, "size must be the tower's image_size, 32"),
    ],
)
def test_files_that_are_not_understood_are_refused(model_of, name, vision, settings, message):
    fields = json.loads((model_of(name).folder / "config.json").read_text())
    config = HFConfig(fields | {"vision_config": fields["vision_config"] | vision})
    settings = HFConfig(model_of(name).processor.image_processor.to_dict() | settings)
    spec = find_family(config).towers[0]
    with pytest.raises(InvalidArgumentError, match=message):
        spec.build(config, "float32"), spec.build_processor(config, settings)


def test_mistral3_takes_only_the_last_layer_of_its_tower():
    config = HFConfig({"model_type": "mistral3", "vision_feature_layer": [-2, -1]})
    with pytest.raises(InvalidArgumentError, match="vision_feature_layer must be -1"):
        find_family(config).towers[0].build(config, "float32")


def test_idefics3_holds_only_a_llama():
    config = HFConfig({"model_type": "idefics3", "text_config": {"model_type": "qwen2"}})
    with pytest.raises(CheckpointError, match=r"text_config's model_type .* got 'qwen2'"):
        build_model(config, "float32")


@pytest.mark.slow
# With q, k and v in one matrix, in three, and in three that clamp their sums.
@pytest.mark.parametrize(
    "name", ["qwen3_5", "gemma3", "gemma4-small", *["mistral3", "llama4"] * IS_EXHAUSTIVE]
)
def test_a_split_tower_gives_the_same_rows(model_of, name):
    tower, processor = load_tower(model_of(name).folder)
    [crop] = (prepared := processor.prepare(picture(15, 11))).crops
    part, splits = split_tower(tower, 2)
    assert len(splits) > 10
    layout, tensors = WeightLayout(part, None), named_shapes(tower)

    def call(shard):
        weights = [jnp.asarray(tensors[name]) for name in layout.names]
        for index, split in enumerate(map(splits.get, layout.names)):
            if split:
                weights[index] = weights[index].take(jnp.array(split.indices)[shard], split.axis)
        return layout.bind(weights)(tower.pad(crop, tower.buckets[0]), crop.size, Backend())

    for rows in jax.jit(jax.vmap(call, axis_name=AXIS))(np.arange(2)):
        np.testing.assert_allclose(rows[: crop.num_rows], encode(tower, prepared), atol=1e-5)


@pytest.mark.slow
def test_a_split_tower_lowers_to_cudnn(model_of):
    whole, _ = load_tower(model_of("qwen3_5").folder, dtype="bfloat16")
    layout = WeightLayout(split_tower(whole, 2)[0], HOPPER)
    call = jax.shard_map(
        lambda weights, *inputs: layout.bind(weights)(*inputs, HOPPER),
        mesh=jax.sharding.Mesh(jax.devices()[:2], (AXIS,)),
        in_specs=jax.P(),
        out_specs=jax.P(),
        check_vma=False,
    )
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in layout.shapes]
    with pretend_cudnn():
        traced = jax.jit(call).trace(shapes, whole.input_shapes(4096), np.int32(4000))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert 4096 in whole.buckets  # a picture of 1,024 x 1,024 needs no padding
    assert text.count("__cudnn$fmha") == 1  # the blocks share one function
