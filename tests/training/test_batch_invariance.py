"""With `batch_invariant=True`, a trainer's module gives the bits that an engine sampled with."""

import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

from jaxllm import LoRARequest
from jaxllm.errors import InvalidArgumentError
from jaxllm.models.training import steps
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, VOCAB_SIZE, make_variant
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.helpers import small_engine
from tests.support.rollouts import ENGINE, roll_out
from tests.support.training import (
    assert_same_results,
    load,
    load_reference,
    logprobs_and_gradients,
    random_segment_ids,
    reference_results,
    relative_error,
    wrap_all,
)

pytestmark = pytest.mark.slow

FAMILIES = [x for x in VARIANTS if "wrapped" not in x]
TEMPERATURES = 1.0, 0.7, 1.3
SEGMENT_IDS = random_segment_ids(np.random.default_rng(3), 3, 70)
WEIGHTS = np.random.default_rng(0).random((3, 69), np.float32)


def sample(folder, dtype="bfloat16", segment_ids=SEGMENT_IDS, adapter=None, **keywords):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}  # for the fewest programs
    with small_engine(folder, dtype=dtype, **ENGINE | sizes | keywords) as llm:
        if request := adapter and LoRARequest("policy", 1):
            llm.add_lora(request, adapter)
        return roll_out(llm, segment_ids, TEMPERATURES, VOCAB_SIZE, request)


def score(model, rollouts, **options):
    """The model and all inputs are constants, which XLA is free to fold."""
    return jax.jit(lambda: model.token_logprobs(rollouts.tokens, **rollouts.options | options))()


@pytest.fixture
def small_steps(monkeypatch):
    """They cut sequences, run out of slots, and use pages again."""
    monkeypatch.setattr(steps, "MAX_TOKENS", 32)
    monkeypatch.setattr(steps, "MAX_SEQUENCES", 2)


@pytest.fixture(scope="module")
def rollouts(tiny_folder):
    return sample(tiny_folder)


@pytest.mark.parametrize("variant", FAMILIES if IS_EXHAUSTIVE else ["qwen3_5_moe"])
def test_master_weights_give_the_engines_bits_under_grad(variant, tmp_path, small_steps):
    options = {"dtype": "bfloat16", "param_dtype": "float32", "batch_invariant": True}
    model = load_reference(make_variant(variant), tmp_path, **options)
    rollouts = sample(tmp_path)
    logprobs, _ = logprobs_and_gradients(model, rollouts.tokens, WEIGHTS, **rollouts.options)
    assert rollouts.count_differences(logprobs) == 0


@pytest.mark.parametrize("variant", FAMILIES if IS_EXHAUSTIVE else ["gemma4-small"])
def test_values_and_gradients_are_those_of_transformers(variant, tmp_path, small_steps):
    reference = make_variant(variant)
    model = load_reference(reference, tmp_path, batch_invariant=True)
    batch = np.random.default_rng(0).integers(VOCAB_SIZE, size=SEGMENT_IDS.shape), WEIGHTS
    actual = logprobs_and_gradients(model, *batch, segment_ids=SEGMENT_IDS, temperature=0.7)
    assert_same_results(actual, reference_results(reference, *batch, SEGMENT_IDS, 0.7))


def test_only_the_option_gives_the_bits(tiny_folder, rollouts):
    exact, usual = (load(tiny_folder, "bfloat16", batch_invariant=x) for x in (True, False))
    assert rollouts.count_differences(score(exact, rollouts)) == 0
    assert rollouts.count_differences(score(usual, rollouts)) > 0


def test_one_sequence_outside_jit_and_its_logits(tiny_folder, rollouts):
    model = load(tiny_folder, "bfloat16", batch_invariant=True)
    segment = np.flatnonzero(SEGMENT_IDS[0] == np.bincount(SEGMENT_IDS[0])[1:].argmax() + 1)
    tokens, expected = rollouts.tokens[0, segment], rollouts.logprobs[0, segment[:-1]]
    with jax.enable_x64(True), jax.default_matmul_precision("bfloat16"):
        np.testing.assert_array_equal(model.token_logprobs(tokens), expected)
    logits = model(tokens)
    own = jax.nn.log_softmax(logits)[np.arange(len(expected)), tokens[1:]]
    np.testing.assert_allclose(own, expected, atol=2e-6)
    packed = model(rollouts.tokens, segment_ids=SEGMENT_IDS)
    np.testing.assert_array_equal(packed[0, segment], logits)
    assert not packed[SEGMENT_IDS == 0].any()


def test_the_ordinary_pass_runs_only_backwards(tiny_folder):
    def num_products(function, model):
        """The engine's pass has flat steps, and the ordinary one has rows of 13 tokens."""
        text = jax.jit(function).lower(model).compile().as_text()
        return len(re.findall(r"\[(?:1,)?13,\d+\]\S* dot\(", text))

    def loss(model):
        return model.token_logprobs(np.arange(13)).sum()

    exact, usual = (load(tiny_folder, batch_invariant=x) for x in (True, False))
    assert num_products(loss, exact) == 0 < num_products(loss, usual)
    if IS_EXHAUSTIVE:
        both = nnx.value_and_grad(loss)
        assert (
            0 < num_products(both, exact) <= num_products(both, usual) - num_products(loss, usual)
        )


@pytest.mark.parametrize("variant", ["qwen3_moe", *["nemotron_h", "llama4"] * IS_EXHAUSTIVE])
def test_replayed_experts_and_positions(variant, tmp_path):
    model = load_reference(make_variant(variant), tmp_path, batch_invariant=True)
    rollouts = sample(tmp_path, "float32", enable_return_routed_experts=True)
    call = jax.jit(lambda x, **more: x.token_logprobs(rollouts.tokens, **rollouts.options | more))
    index = np.arange(70)
    starts = np.maximum.accumulate(index * (np.diff(SEGMENT_IDS, prepend=0) != 0), axis=1)
    own = {"routed_experts": rollouts.routed_experts, "positions": index - starts}
    assert rollouts.count_differences(call(model, **own)) == 0
    others = {name: np.flip(x, axis=1) for name, x in own.items()}
    expected = call(load(tmp_path), **others)
    np.testing.assert_allclose(call(model, **others), expected, atol=1e-4)
    assert relative_error(call(model, **own | {"positions": others["positions"]}), expected) > 1e-3


@pytest.mark.parametrize("name", PUBLISHED_FORMATS if IS_EXHAUSTIVE else ["gptq-desc-act"])
def test_adapters_over_a_quantized_model(name, tmp_path):
    """The engine has more slots and ranks, and slots for matrices that are not adapted."""
    save_in_format(tmp_path, *PUBLISHED_FORMATS[name])
    model = load(tmp_path, "bfloat16", batch_invariant=True)
    wrap_all(model.model, leaving=("k_proj", "down_proj"))
    limits = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32}
    rollouts = sample(tmp_path, adapter=model, language_model_only=True, **limits)
    assert rollouts.count_differences(score(model, rollouts)) == 0


@pytest.mark.parametrize("kind", [AxisType.Explicit, *[AxisType.Auto] * IS_EXHAUSTIVE], ids=str)
@pytest.mark.parametrize("is_set", [True, *[False] * IS_EXHAUSTIVE])
def test_a_mesh_gives_the_bits_of_one_device(kind, is_set, tiny_folder, rollouts):
    mesh = jax.make_mesh((2,), ("fsdp",), (kind,), devices=jax.devices("cpu"))
    model = load(tiny_folder, "bfloat16", mesh=mesh, batch_invariant=True)
    with jax.set_mesh(mesh) if is_set else nullcontext():
        results = logprobs_and_gradients(model, rollouts.tokens, WEIGHTS, **rollouts.options)
    assert rollouts.count_differences(results[0]) == 0
    head = model.lm_head.weight[...]
    assert results[1]["lm_head.weight"].sharding.is_equivalent_to(head.sharding, 2)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="CI has no time for it")
@pytest.mark.parametrize("check_vma", [False, True])
def test_inside_the_callers_own_shard_map(check_vma, tiny_folder, rollouts):
    mesh = jax.make_mesh((3,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P("rows")}
    call = lambda model, tokens, options: model.token_logprobs(tokens, **options)  # noqa: E731
    spread = jax.jit(jax.shard_map(call, mesh=mesh, check_vma=check_vma, **specs))
    model = load(tiny_folder, "bfloat16", batch_invariant=True)
    assert rollouts.count_differences(spread(model, rollouts.tokens, rollouts.options)) == 0


def test_what_an_engine_could_not_run_is_refused(tiny_folder):
    model, rngs = load(tiny_folder, batch_invariant=True), nnx.Rngs(0)
    model.value_head = nnx.Linear(model.hidden_size, 1, rngs=rngs)
    assert jax.eval_shape(model.hidden_states, jnp.arange(5)).shape == (5, model.hidden_size)
    mlp = model.model.layers[1].mlp
    base, sizes = mlp.up_proj, (mlp.up_proj.in_size, 2, mlp.up_proj.out_size)
    once = nnx.LoRA(*sizes, base_module=base, rngs=rngs)
    for wrapper, name in {
        nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), base): "Sequential",
        nnx.LoRA(*sizes, base_module=once, rngs=rngs): "LoRA",
    }.items():
        mlp.up_proj = wrapper
        with pytest.raises(
            InvalidArgumentError, match=rf"{name} at model\.layers\.1\.mlp\.up_proj"
        ):
            model.token_logprobs([1, 2])
    with pytest.raises(InvalidArgumentError, match="batch_invariant"):
        load(tiny_folder, batch_invariant="yes")
