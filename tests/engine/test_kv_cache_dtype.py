"""FP8 pages, against transformers with its keys and values rounded through FP8."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.gemma4 import modeling_gemma4

from jaxllm import InvalidArgumentError
from jaxllm.cli.bench import step_bytes
from jaxllm.engine.planning.cache import StateCosts
from pallas_kernels.window import NO_WINDOW
from tests.kernels.common import HOPPER
from tests.support.engine import (
    cache_arrays,
    handle_of,
    held_bytes,
    interrupted,
    poison_state,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import FULL, SLIDING, VARIANTS, make_reference, make_variant
from tests.support.helpers import (
    assert_matches,
    edit_json,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    round_attention_to_fp8,
    small_engine,
)
from tests.support.memory_plans import GIB, model_of, plan

# The second layer has no scales, and the last two borrow. Some of the first's keys saturate.
LAYERS = {"layer_types": [SLIDING, FULL, SLIDING, FULL], "num_hidden_layers": 4}
SCALES = {"k_scale": 0.004, "v_scale": 0.3}
ONE_SEQUENCE = {"kv_cache_dtype": "fp8", "max_num_seqs": 1, "max_num_batched_tokens": 16}
PROMPTS = random_prompts(25, 3)


@pytest.fixture(scope="module")
def reference():
    model_type, fields = VARIANTS["gemma4-small"]
    model = make_reference(model_type, **fields | LAYERS)
    model.set_attn_implementation("eager")
    for name, scale in SCALES.items():
        model.model.layers[0].self_attn.register_buffer(name, torch.tensor([scale]))
    return model


@pytest.fixture
def oracle(reference, monkeypatch):
    round_attention_to_fp8(
        monkeypatch, modeling_gemma4, lambda layer: SCALES.values() if layer.is_sliding else (1, 1)
    )
    return partial(reference_logprobs, reference)


@pytest.fixture(scope="module")
def llm(reference, tmp_path_factory):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    edit_json(folder / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    with small_engine(folder, **ONE_SEQUENCE) as llm:
        poison_state(llm)
        yield llm


@pytest.mark.slow
def test_outputs_and_prefix_hits_match_the_oracle(llm, oracle):
    assert {x.dtype.name for x in cache_arrays(llm)} == {"float8_e4m3fn"}
    outputs = generate(llm, PROMPTS) + generate(llm, PROMPTS[:1])
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 16]
    assert_matches(outputs, oracle)


@pytest.mark.slow
def test_sleep_keeps_fp8_pages(llm, oracle):
    sleep = partial(handle_of(llm).sleep, 1, "keep")
    with interrupted(llm, PROMPTS[:1], greedy(), 5, sleep) as (outputs, slept):
        assert slept.result().is_sleeping
        assert not outputs.done()
        llm.wake_up()
        assert_matches(outputs.result(), oracle)


def assert_wakes_the_same(llm):
    llm.reset_prefix_cache()
    [expected], before = generate(llm, PROMPTS[:1]), held_bytes(llm)
    assert expected.outputs[0].finish_reason == "length"
    for level in (1, 2) * 3:
        llm.sleep(level)
        llm.wake_up()
        assert held_bytes(llm) == before
        assert generate(llm, PROMPTS[:1])[0].outputs == expected.outputs


@pytest.mark.slow
def test_scales_and_every_other_weight_wake_bit_for_bit(llm, oracle):
    assert_wakes_the_same(llm)
    assert_matches(generate(llm, PROMPTS), oracle)


# Each takes seconds, and sleep treats all state alike.
@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS if IS_EXHAUSTIVE else ["nemotron_h"])
def test_every_family_wakes_the_same_with_fp8_pages(variant, tmp_path):
    make_variant(variant).save_pretrained(tmp_path)
    with small_engine(tmp_path, **ONE_SEQUENCE) as llm:
        assert_wakes_the_same(llm)


@pytest.mark.parametrize(("name", "value"), [("k_norm.weight", np.inf), ("v_scale", 0)])
def test_saturation_does_not_hide_bad_weights(llm, reference, name, value):
    name = f"model.layers.0.self_attn.{name}"
    good = reference.state_dict()[name].numpy()
    llm.update_weights({name: np.full_like(good, value)})
    [output] = generate(llm, PROMPTS[1:])
    llm.update_weights({name: good})
    assert "non-finite logits" in output.outputs[0].stop_reason


@pytest.mark.slow
def test_new_scales_make_kept_sequences_start_again(llm, reference, oracle):
    name, handle = "model.layers.0.self_attn.k_scale", handle_of(llm)
    llm.update_weights({name: 2 * reference.state_dict()[name]})
    update = partial(handle.update_weights, {name: reference.state_dict()[name]}, None)
    changes = partial(handle.pause, "keep", False), update, handle.resume
    with interrupted(llm, PROMPTS[0], greedy(), 1, *changes) as (outputs, *_):
        assert_matches(outputs.result(), oracle)


@pytest.mark.slow
def test_the_same_memory_holds_twice_the_tokens():
    sized = partial(plan, "llama-3.1-8b", max_model_len=4096, kv_cache_memory_bytes=GIB)
    for name, num_pages in {"auto": 128, "bfloat16": 128, "fp8": 256, "fp8_e4m3": 256}.items():
        assert 1 + sized(kv_cache_dtype=name).num_pages[NO_WINDOW] == num_pages
    model, capacity = model_of("llama-3.1-8b"), sized(kv_cache_dtype="fp8")
    logged = StateCosts(model, HOPPER, capacity.page_dtype).describe(capacity)
    assert logged.startswith("16,320 tokens in float8_e4m3fn for global attention (1.0")
    floor = partial(step_bytes, model, page_dtype=capacity.page_dtype)
    assert floor(64, 1000) - floor(0, 1000) == 64 * 1000 * 64 * 1024


@pytest.mark.parametrize("name", ["fp8_e5m2", "float16", 8])
def test_other_dtypes_are_refused_by_name(name):
    with pytest.raises(InvalidArgumentError, match=rf"kv_cache_dtype.*fp8_e4m3, bfloat16.*{name}"):
        plan("llama-3.1-8b", kv_cache_dtype=name)
