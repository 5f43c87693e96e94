"""One harness for every family: the engine against transformers, in float32."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxllm
from tests.helpers import (
    LLAMA3_ROPE,
    TOLERANCE,
    VARIANTS,
    assert_all_free,
    assert_matches,
    edit_json,
    engine_of,
    generate,
    greedy,
    make_reference,
    poison_state,
    random_prompts,
    reference_logits,
    reference_logprobs,
    small_engine,
    squeezed_engine,
)


@pytest.fixture(scope="module", params=VARIANTS)
def saved(request, tmp_path_factory):
    model_type, fields = VARIANTS[request.param]
    reference, folder = make_reference(model_type, **fields), tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder, max_shard_size="40KB" if model_type == "llama" else "1GB")
    return folder, reference


@pytest.fixture(scope="module")
def shared_llm(saved):
    with small_engine(saved[0], max_num_batched_tokens=13) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    poison_state(shared_llm)
    yield shared_llm
    assert_all_free(engine_of(shared_llm).scheduler)


@pytest.fixture
def oracle(saved):
    return partial(reference_logprobs, saved[1])


def test_alone(llm, oracle):
    assert_matches(generate(llm, random_prompts(9), greedy(40, prompt_logprobs=3)), oracle)


def test_chunked_in_a_batch_larger_than_the_engine(llm, oracle):
    prompts = random_prompts(1, 15, 16, 17, 150, 33, 2)
    params = [greedy(5 + 3 * i, prompt_logprobs=2 if i % 2 else None) for i in range(len(prompts))]
    assert_matches(generate(llm, prompts, params), oracle)


def test_prefix_hit(llm, oracle):
    [first] = generate(llm, random_prompts(70), greedy(20))
    turn = first.prompt_token_ids + first.outputs[0].token_ids
    prompts = [{"prompt_token_ids": ids} for ids in ([*turn, 5, 6], turn[:64], [*turn[:40], 7])]
    outputs = generate(llm, prompts)
    assert [output.num_cached_tokens for output in (first, *outputs)] == [0, 80, 48, 32]
    assert_matches(outputs, oracle)


def test_preemption(saved, oracle):
    with squeezed_engine(saved[0]) as llm:
        poison_state(llm)
        outputs = generate(llm, random_prompts(14, 9, 12, 30), greedy(60, prompt_logprobs=1))
        scheduler = engine_of(llm).scheduler
    assert scheduler.num_preemptions > 0
    assert_all_free(scheduler)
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


def test_cache_free_call_and_its_gradients(saved):
    folder, reference = saved
    model = jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False)
    tokens = np.array([prompt["prompt_token_ids"] for prompt in random_prompts(40, 40)])

    def loss_of(model):
        logprobs = jax.nn.log_softmax(model(tokens))
        return -jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], axis=-1).mean(), logprobs

    (_, logprobs), gradients = nnx.jit(nnx.value_and_grad(loss_of, has_aux=True))(model)
    result = reference(torch.tensor(tokens), labels=torch.tensor(tokens))
    np.testing.assert_allclose(logprobs, result.logits.log_softmax(-1).detach(), atol=TOLERANCE)

    names, parameters = zip(*reference.named_parameters(), strict=True)
    expected = dict(zip(names, torch.autograd.grad(result.loss, parameters), strict=True))
    actual = {".".join(map(str, path)): value[...] for path, value in nnx.to_flat_state(gradients)}
    assert actual.keys() == expected.keys()
    for name, gradient in actual.items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)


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


def assert_same_logits(folder, reference, **keywords):
    token_ids = random_prompts(100)[0]["prompt_token_ids"]
    model = jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False, **keywords)
    np.testing.assert_allclose(model(token_ids), reference_logits(reference, token_ids), atol=1e-4)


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
