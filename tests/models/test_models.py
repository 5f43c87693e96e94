"""One harness for every family: the engine against transformers, in float32."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import jaxllm
from jaxllm.cli import main
from tests.support.engine import (
    assert_nothing_held,
    capacity_of,
    counted_tokens,
    handle_of,
    interrupted,
    poison_state,
    squeezed,
)
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import LLAMA3_ROPE, LOOKALIKES, SAMPLED, make_reference, make_variant
from tests.support.helpers import (
    TOLERANCE,
    assert_matches,
    assert_same_logits,
    edit_json,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)

QUICK = ("llama", "qwen3_5_moe")  # between them, every kind of block but Mamba-2
# A group runs on one worker, which then builds its engine once.
GROUPED = [
    pytest.param(x, marks=[pytest.mark.xdist_group(x), *([] if x in QUICK else [pytest.mark.slow])])
    for x in SAMPLED
]

# In CI, `tests/training/test_sequences.py` compares the gradients of these.
TRAINED_ELSEWHERE = ("qwen3_5_moe", "gemma4-small", "gpt_oss", "llama4")


@pytest.fixture(scope="module", params=GROUPED)
def saved(request, tmp_path_factory):
    reference, folder = make_variant(request.param), tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder, max_shard_size="1GB" if "-" in request.param else "40KB")
    return folder, reference


@pytest.fixture(scope="module")
def shared_llm(saved):
    with small_engine(saved[0], max_num_batched_tokens=13) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    poison_state(shared_llm)
    yield shared_llm
    assert_nothing_held(shared_llm)


@pytest.fixture
def oracle(saved):
    return partial(reference_logprobs, saved[1])


@pytest.fixture
def variant(saved, request):
    return request.node.callspec.params["saved"]


@pytest.fixture
def once_for_each_language_model(variant):
    """A wrapper changes the names of tensors, and nothing in a step."""
    inner, is_wrapped, _ = variant.partition("-wrapped")
    if is_wrapped and inner in SAMPLED and not IS_EXHAUSTIVE:
        pytest.skip("its language model is one of the others")


whatever_the_wrapper = pytest.mark.usefixtures("once_for_each_language_model")


def test_alone(llm, oracle):
    assert_matches(generate(llm, random_prompts(9), greedy(40, prompt_logprobs=3)), oracle)


@whatever_the_wrapper
def test_chunked_in_a_batch_larger_than_the_engine(llm, oracle):
    prompts = random_prompts(1, 15, 16, 17, 150, 33, 2)
    params = [greedy(5 + 3 * i, prompt_logprobs=2 if i % 2 else None) for i in range(len(prompts))]
    assert_matches(generate(llm, prompts, params), oracle)


@whatever_the_wrapper
def test_prefix_hit(llm, oracle):
    [first] = generate(llm, random_prompts(70), greedy(20))
    turn = first.prompt_token_ids + first.outputs[0].token_ids
    # The next turn; one whose template rewrote the prompt's end; two that part from it early.
    stems = [turn, turn[:62], turn[:40], turn[:41]]
    outputs = [generate(llm, {"prompt_token_ids": [*stem, 5, 6] + [7] * 40})[0] for stem in stems]
    # Recurrent state at a fork is kept only once the fork is known.
    at_fork = 0 if capacity_of(llm).is_recurrent else 32
    assert [output.num_cached_tokens for output in (first, *outputs)] == [0, 80, 48, at_fork, 32]
    assert_matches(outputs, oracle)


@whatever_the_wrapper
def test_preemption(llm, oracle):
    with squeezed(llm):
        outputs = generate(llm, random_prompts(14, 9, 12, 30), greedy(60, prompt_logprobs=1))
    assert_matches(outputs, oracle)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep(llm, oracle, level):
    prompts = random_prompts(50, 3)
    before = generate(llm, prompts)
    for _ in range(3):
        llm.sleep(level)
        llm.wake_up()
        after = generate(llm, prompts)
        assert [output.num_cached_tokens for output in after] == [0, 0]
        assert [output.outputs for output in after] == [output.outputs for output in before]
    assert_matches(after, oracle)


@whatever_the_wrapper
def test_requests_that_sleep_keeps_are_not_computed_again(llm, oracle):
    """One decodes beyond its window, one is halfway through its prompt, and one waits."""
    prompts = random_prompts(45, 90, 4)
    with counted_tokens(llm) as undisturbed:
        generate(llm, prompts)
    llm.reset_prefix_cache()
    sleep = partial(handle_of(llm).sleep, 1, "keep")
    with (
        counted_tokens(llm) as counts,
        interrupted(llm, prompts, greedy(), 8, sleep) as (outputs, slept),
    ):
        assert slept.result().is_sleeping
        assert not outputs.done()
        llm.wake_up()
        assert_matches(outputs.result(), oracle)
    assert sum(counts) == sum(undisturbed)


def assert_transformers_reads(folder, reference):
    load = transformers.AutoModelForCausalLM.from_pretrained
    exported, problems = load(folder, output_loading_info=True)
    assert not any(problems.values())
    token_ids = random_prompts(40)[0]["prompt_token_ids"]
    expected = reference_logprobs(reference, token_ids)
    np.testing.assert_allclose(reference_logprobs(exported, token_ids), expected, atol=1e-5)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalikes_logits_and_conversion(name, tmp_path):
    reference = make_variant(name)
    reference.save_pretrained(tmp_path / "model")
    for source, target in (("model", "orbax"), ("orbax", "hf")):
        assert main(["convert", str(tmp_path / source), str(tmp_path / target)]) == 0
    assert_same_logits(tmp_path / "orbax", reference)
    assert_transformers_reads(tmp_path / "hf", reference)


def test_update_save_and_convert(llm, oracle, saved, variant, tmp_path):
    trained = make_variant(variant, seed=1)
    prompts = random_prompts(40)
    generate(llm, prompts)
    llm.update_weights(trained.state_dict())
    assert_matches(generate(llm, prompts), partial(reference_logprobs, trained))

    llm.save_checkpoint(tmp_path / "orbax")
    llm.sleep(2)
    llm.wake_up()
    assert_matches(generate(llm, prompts), partial(reference_logprobs, trained))

    assert main(["convert", str(tmp_path / "orbax"), str(tmp_path / "hf")]) == 0
    assert_transformers_reads(tmp_path / "hf", trained)

    llm.update_weights(saved[0])
    assert_matches(generate(llm, prompts), oracle)


@whatever_the_wrapper
def test_cache_free_call_and_its_gradients(saved, variant):
    if variant in TRAINED_ELSEWHERE and not IS_EXHAUSTIVE:
        pytest.skip("its gradients are compared on packed rows")
    folder, reference = saved
    model = jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False)
    tokens = np.array([prompt["prompt_token_ids"] for prompt in random_prompts(40, 40)])

    def loss_of(model):
        logprobs = jax.nn.log_softmax(model(tokens))
        return -jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], axis=-1).mean(), logprobs

    (_, logprobs), gradients = nnx.jit(nnx.value_and_grad(loss_of, has_aux=True))(model)
    result = reference(input_ids=torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False)
    np.testing.assert_allclose(logprobs, result.logits.log_softmax(-1).detach(), atol=TOLERANCE)

    names, parameters = zip(*reference.named_parameters(), strict=True)
    # Those of a wrapper's towers have none.
    wanted = torch.autograd.grad(result.loss, parameters, allow_unused=True)
    names = [name.replace("language_model.", "") for name in names]
    expected = {name: x for name, x in zip(names, wanted, strict=True) if x is not None}
    actual = {".".join(map(str, path)): value[...] for path, value in nnx.to_flat_state(gradients)}
    assert all(np.isfinite(gradient).all() for gradient in actual.values())
    buffers = {name.replace("language_model.", "") for name, _ in reference.named_buffers()}
    assert actual.keys() - buffers == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(actual[name], gradient, atol=1e-5, err_msg=name)
    # A trainer maps over a policy and its reference together.
    again = jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False)
    assert jax.tree.structure(again) == jax.tree.structure(model)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
ROPES = {
    "plain": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    "llama3": LLAMA3_ROPE,
    "llama3-step": LLAMA3_ROPE | {"high_freq_factor": 1.0},
    "yarn": YARN | {"original_max_position_embeddings": 64},
    "yarn-tuned": YARN
    | {"beta_fast": 8.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5},
}


@pytest.mark.parametrize("rope", ROPES)
def test_rope_in_both_spellings(rope, tmp_path):
    reference = make_reference("llama", rope_parameters=ROPES[rope])
    reference.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference)

    scaling = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old = {"rope_theta": theta, "rope_scaling": None if rope == "plain" else scaling}
    edit_json(tmp_path / "config.json", rope_parameters=..., **old)
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_theta": 500.0}, {"rope_type": "default", "rope_theta": 500.0}),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "factor": 2.0},
        ),
        (
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
            {"rope_type": "yarn", "factor": 4.0},
        ),
    ],
)
def test_rope_overrides_keep_theta_unless_they_set_it(overrides, rope, tmp_path):
    make_reference("qwen3", rope_parameters=ROPES["plain"]).save_pretrained(tmp_path)
    reference = make_reference("qwen3", rope_parameters={"rope_theta": 1e6} | rope)
    assert_same_logits(tmp_path, reference, hf_overrides=overrides)
