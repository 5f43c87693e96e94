"""The experts that an engine reports, against transformers' routers."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxllm import InvalidArgumentError, SamplingParams, load_model
from tests.support.engine import (
    counted_tokens,
    handle_of,
    interrupted,
    squeezed,
    use_one_bucket_in_ci,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, make_reference, make_variant
from tests.support.helpers import TOLERANCE, generate, greedy, random_prompts, small_engine
from tests.support.proposers import ALWAYS, proposing
from tests.support.trainers import assert_routes_match, reference_routes

pytestmark = pytest.mark.slow

ON = {"enable_return_routed_experts": True}
FEW_BUCKETS = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
PROMPTS = random_prompts(70, 5, 33)
FAMILIES = ["nemotron_h", "gpt_oss", "llama4", "gemma4", "qwen3_next", "qwen3_5_moe"]
# With the number of devices.
CASES = [("nemotron_h", 1), ("gpt_oss", 2)]
if IS_EXHAUSTIVE:
    CASES = [(name, count) for name in FAMILIES for count in (1, 2)]


def make_model(seed=0, **fields):
    """Its first layer has no experts, and the other two have."""
    model_type, own = VARIANTS["qwen3_moe"]
    return make_reference(model_type, seed=seed, **own | {"num_hidden_layers": 3} | fields)


@pytest.fixture(scope="module")
def model():
    return make_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("experts"))
    return folder


@pytest.fixture(scope="module")
def shared_llm(folder):
    with small_engine(folder, **ON) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm, folder):
    shared_llm.update_weights(folder)
    return shared_llm


def test_chunked_prompts_and_their_samples_have_every_read_token(llm, model):
    outputs = generate(llm, PROMPTS, SamplingParams(n=3, seed=1, max_tokens=20))
    assert_routes_match(outputs, model)
    routes = outputs[0].outputs[2].routed_experts
    assert (routes.shape, routes.dtype) == ((70 + 19, 2, 2), np.uint8)


def assert_module_replays(folder, output):
    """It agrees with the engine on the engine's routes, and not on others."""
    [sample], module = output.outputs, load_model(folder, dtype="float32", use_tqdm_on_load=False)
    token_ids = np.array(output.prompt_token_ids + sample.token_ids)
    score = jax.jit(lambda module, x: module.token_logprobs(token_ids, routed_experts=x))
    sampled = [row[id_].logprob for id_, row in zip(sample.token_ids, sample.logprobs, strict=True)]
    own, shifted = (
        np.abs(score(module, routes)[-len(sampled) :] - np.array(sampled)).max()
        for routes in (sample.routed_experts, np.roll(sample.routed_experts, 1, axis=0))
    )
    assert own < TOLERANCE < shifted / 10


def test_the_module_replays_them(llm, folder):
    assert_module_replays(folder, *generate(llm, PROMPTS[2]))


@pytest.mark.parametrize("start", [0, 21, 80, 83, 100])
def test_a_prefix_hit_has_the_routes_that_it_did_not_compute(llm, model, start):
    [first] = generate(llm, PROMPTS[0], greedy(20, routed_experts_prompt_start=70))
    turn = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids + [3] * 10}
    with counted_tokens(llm) as counts:
        outputs = generate(llm, turn, greedy(4, routed_experts_prompt_start=start))
    assert (outputs[0].num_cached_tokens, counts[0]) == (80, 20)
    assert_routes_match(outputs, model, start)


def test_an_embedding_leaves_its_routes_in_the_cache(llm, model):
    llm.embed(PROMPTS[0], use_tqdm=False)
    outputs = generate(llm, PROMPTS[0], greedy(0))
    assert outputs[0].num_cached_tokens == 64
    assert_routes_match(outputs, model)


def test_preemption_and_reused_pages_change_nothing(llm, model):
    with squeezed(llm):
        outputs = generate(llm, random_prompts(20, 30, 25, 10), greedy(40))
    assert_routes_match(outputs, model)


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_changes_nothing(llm, model, level):
    handle = handle_of(llm)
    changes = partial(handle.sleep, level, "keep"), partial(handle.wake_up, None)
    with interrupted(llm, PROMPTS, greedy(), 3, *changes) as (outputs, *_):
        assert_routes_match(outputs.result(), model)


@pytest.mark.parametrize("num_steps", [1, 8])
def test_each_token_keeps_the_routes_of_the_weights_that_gave_it(llm, model, num_steps):
    new = make_model(seed=1)
    update = partial(handle_of(llm).update_weights, new.state_dict(), None)
    with interrupted(llm, PROMPTS[0], greedy(20), num_steps, update) as (outputs, *_):
        [output] = outputs.result()
    [sample], split = output.outputs, output.outputs[0].weight_versions[-1].start
    read, split = output.prompt_token_ids + sample.token_ids[:-1], split and 69 + split
    expected = [reference_routes(model, read)[:split], reference_routes(new, read)[split:]]
    np.testing.assert_array_equal(np.sort(sample.routed_experts), np.concatenate(expected))
    later = generate(llm, {"prompt_token_ids": read})
    assert later[0].num_cached_tokens == 80
    assert_routes_match(later, new)


def test_only_a_streams_last_output_has_them_and_an_abort_keeps_them(llm, model):
    *earlier, last = llm.stream(PROMPTS[1], greedy(3))
    assert [x.outputs[0].routed_experts for x in earlier] == [None, None]
    assert len(last.outputs[0].routed_experts) == 5 + 2
    abort = partial(handle_of(llm).sleep, 0, "abort")
    with interrupted(llm, random_prompts(5, 200), greedy(), 3, abort) as (outputs, *_):
        begun, unbegun = outputs.result()
    llm.wake_up()
    assert_routes_match([begun], model)
    assert unbegun.outputs[0].routed_experts is None


def test_rejected_drafts_leave_no_routes(folder, model):
    with small_engine(folder, **ON, max_num_seqs=2, speculative_config=ALWAYS) as llm:
        use_one_bucket_in_ci(llm)
        plain = generate(llm, PROMPTS, greedy(30))
        stop = plain[1].outputs[0].token_ids[9]
        for proposer, params in [
            ("random", greedy(30)),
            ("right", greedy(30, stop_token_ids=[stop])),
        ]:
            llm.reset_prefix_cache()
            with proposing(llm, proposer, plain):
                assert_routes_match(generate(llm, PROMPTS, params), model)
            again = {"prompt_token_ids": plain[0].prompt_token_ids + plain[0].outputs[0].token_ids}
            assert_routes_match(generate(llm, again, greedy(1)), model)


@pytest.mark.parametrize(("variant", "num_devices"), CASES)
def test_each_family_on_one_device_or_split(variant, num_devices, tmp_path):
    (model := make_variant(variant)).save_pretrained(tmp_path)
    with small_engine(tmp_path, **ON, **FEW_BUCKETS, tensor_parallel_size=num_devices) as llm:
        outputs = generate(llm, PROMPTS[:1] * 2, greedy(4))
    assert outputs[1].num_cached_tokens
    assert_routes_match(outputs, model)
    assert_module_replays(tmp_path, outputs[1])


def test_replicas_in_other_processes_send_them_with_numbers_above_255(tmp_path):
    (model := make_model(num_experts=300, moe_intermediate_size=4)).save_pretrained(tmp_path)
    with small_engine(tmp_path, **ON, **FEW_BUCKETS, data_parallel_size=2) as llm:
        outputs = generate(llm, PROMPTS[2], greedy(3))
    assert_routes_match(outputs, model)
    assert outputs[0].outputs[0].routed_experts.max() > 255


def test_what_cannot_work_is_refused_by_name(llm, tiny_folder, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"routed_experts_prompt_start .* \(5\), got 6"):
        generate(llm, PROMPTS[1], greedy(routed_experts_prompt_start=6))
    with pytest.raises(InvalidArgumentError, match="needs a model with experts"):
        small_engine(tiny_folder, **ON)
    (model := make_model(use_sliding_window=True, sliding_window=20)).save_pretrained(tmp_path)
    with pytest.raises(InvalidArgumentError, match="needs enable_prefix_caching=False"):
        small_engine(tmp_path, **ON)
    with small_engine(tmp_path, **ON, **FEW_BUCKETS, enable_prefix_caching=False) as windowed:
        assert_routes_match(generate(windowed, PROMPTS[0], greedy(1)), model)
