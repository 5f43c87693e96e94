"""With `batch_invariant=True`, a trainer's module gives the bits that an engine sampled with."""

import re
from contextlib import nullcontext
from functools import partial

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
from tests.support.families import FULL, VARIANTS, VOCAB_SIZE, make_variant
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.helpers import reference_logits, small_engine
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

exhaustive = pytest.mark.skipif(not IS_EXHAUSTIVE, reason="CI has no time for it")

FAMILIES = [x for x in VARIANTS if "wrapped" not in x]
ONE_LAYER = {"num_hidden_layers": 1}
ONE_DONOR = {"layer_types": [FULL] * 2, "num_hidden_layers": 2, "num_kv_shared_layers": 1}
TEMPERATURES = 1.0, 0.7, 1.3
SEGMENT_IDS = random_segment_ids(np.random.default_rng(3), 3, 70)
WEIGHTS = np.random.default_rng(0).random((3, 69), np.float32)


def sample(folder, dtype="bfloat16", segment_ids=SEGMENT_IDS, adapter=None, **keywords):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}  # for the fewest programs
    sizes |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32} if adapter else {}
    with small_engine(folder, dtype=dtype, **ENGINE | sizes | keywords) as llm:
        if request := adapter and LoRARequest("policy", 1):
            llm.add_lora(request, adapter)
        return roll_out(llm, segment_ids, TEMPERATURES, VOCAB_SIZE, request)


@jax.jit
def score(model, tokens, **options):
    return model.token_logprobs(tokens, **options)


@pytest.fixture
def small_steps(monkeypatch):
    """They cut sequences, run out of slots, and use pages again."""
    monkeypatch.setattr(steps, "MAX_TOKENS", 32)
    monkeypatch.setattr(steps, "MAX_SEQUENCES", 2)


@pytest.fixture(scope="module")
def rollouts(tiny_folder):
    return sample(tiny_folder)


@exhaustive
@pytest.mark.parametrize("variant", FAMILIES)
def test_master_weights_give_the_engines_bits_under_grad(variant, tmp_path, small_steps):
    options = {"dtype": "bfloat16", "param_dtype": "float32", "batch_invariant": True}
    model = load_reference(make_variant(variant), tmp_path, **options)
    rollouts = sample(tmp_path)
    logprobs, _ = logprobs_and_gradients(model, rollouts.tokens, WEIGHTS, **rollouts.options)
    assert rollouts.count_differences(logprobs) == 0


@pytest.mark.parametrize(
    ("variant", "changes"),
    [("gemma4-small", ONE_DONOR), *[(x, {}) for x in FAMILIES] * IS_EXHAUSTIVE],
)
def test_values_and_gradients_are_those_of_transformers(variant, changes, tmp_path, small_steps):
    reference = make_variant(variant, **changes)
    model = load_reference(reference, tmp_path, batch_invariant=True)
    batch = np.random.default_rng(0).integers(VOCAB_SIZE, size=SEGMENT_IDS.shape), WEIGHTS
    actual = logprobs_and_gradients(model, *batch, segment_ids=SEGMENT_IDS, temperature=0.7)
    assert_same_results(actual, reference_results(reference, *batch, SEGMENT_IDS, 0.7))


@pytest.mark.parametrize("kind", [AxisType.Explicit, *[AxisType.Auto] * IS_EXHAUSTIVE], ids=str)
@pytest.mark.parametrize("is_set", [True, *[False] * IS_EXHAUSTIVE])
def test_adapters_and_master_weights_on_a_mesh(kind, is_set, tmp_path, small_steps):
    """The engine has more slots and ranks, and slots for matrices that are not adapted."""
    mesh = jax.make_mesh((2,), ("fsdp",), (kind,), devices=jax.devices("cpu"))
    options = {"dtype": "bfloat16", "param_dtype": "float32", "batch_invariant": True}
    model = load_reference(make_variant("llama", **ONE_LAYER), tmp_path, mesh=mesh, **options)
    wrap_all(model, leaving=("k_proj", "down_proj"))
    rollouts = sample(tmp_path, adapter=model, enable_lora_embedding_modules=True)
    with jax.set_mesh(mesh) if is_set else nullcontext():
        results = logprobs_and_gradients(model, rollouts.tokens, WEIGHTS, **rollouts.options)
    assert rollouts.count_differences(results[0]) == 0
    assert all(x.any() for name, x in results[1].items() if "lora" in name)
    name, weight = "model.embed_tokens.weight", model.model.embed_tokens.weight[...]
    assert results[1][name].sharding.is_equivalent_to(weight.sharding, 2)


@exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("variant", ["qwen3_5", "nemotron_h"])
def test_a_model_and_inputs_that_are_constants(variant, dtype, tmp_path):
    """XLA would fold them with the host's `exp` and `sin`, which round otherwise."""
    model = load_reference(make_variant(variant), tmp_path, dtype=dtype, batch_invariant=True)
    rollouts = sample(tmp_path, dtype, np.ones_like(SEGMENT_IDS))
    temperature = rollouts.options["temperature"]
    logprobs = jax.jit(lambda: model.token_logprobs(rollouts.tokens, temperature=temperature))()
    assert rollouts.count_differences(logprobs) == 0


@exhaustive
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


@pytest.mark.parametrize("variant", ["qwen3_5_moe", *["nemotron_h", "llama4"] * IS_EXHAUSTIVE])
def test_a_hybrid_with_replayed_experts_and_positions(variant, tmp_path):
    model = load_reference(make_variant(variant), tmp_path, batch_invariant=True)
    rollouts = sample(tmp_path, "float32", enable_return_routed_experts=True)
    call, index = partial(score, tokens=rollouts.tokens, **rollouts.options), np.arange(70)
    starts = np.maximum.accumulate(index * (np.diff(SEGMENT_IDS, prepend=0) != 0), axis=1)
    own = {"routed_experts": rollouts.routed_experts, "positions": index - starts}
    usual, unreplayed = (
        load(tmp_path),
        own | {"routed_experts": -np.ones_like(rollouts.routed_experts)},
    )
    assert rollouts.count_differences(call(model, **unreplayed)) == 0
    assert rollouts.count_differences(call(model, **own)) == 0
    assert rollouts.count_differences(call(usual, **own)) > 0
    others = {name: np.flip(x, axis=1) for name, x in own.items()}
    expected = call(usual, **others)
    np.testing.assert_allclose(call(model, **others), expected, atol=1e-4)
    assert relative_error(call(model, **own | {"positions": others["positions"]}), expected) > 1e-3


def test_a_quantized_model_is_packed_as_an_engine_packs_it(tmp_path):
    reference, _ = save_in_format(tmp_path, *PUBLISHED_FORMATS["gptq-qwen2"], **ONE_LAYER)
    logits = jax.jit(lambda x: x(np.arange(9)))(load(tmp_path, batch_invariant=True))
    np.testing.assert_allclose(logits, reference_logits(reference, range(9)), atol=1e-4)


@exhaustive
@pytest.mark.parametrize("name", PUBLISHED_FORMATS)
def test_adapters_over_a_quantized_model(name, tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS[name])
    model = load(tmp_path, "bfloat16", batch_invariant=True)
    wrap_all(model.model, leaving=("k_proj", "down_proj"))
    rollouts = sample(tmp_path, adapter=model, language_model_only=True)
    assert rollouts.count_differences(score(model, rollouts.tokens, **rollouts.options)) == 0


@exhaustive
def test_inside_the_callers_own_shard_map(tiny_folder, rollouts):
    mesh = jax.make_mesh((3,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P("rows")}
    spread = partial(jax.shard_map, lambda x, ids, more: score(x, ids, **more), mesh=mesh, **specs)
    arguments = load(tiny_folder, "bfloat16", batch_invariant=True), *rollouts[:2]
    assert rollouts.count_differences(jax.jit(spread(check_vma=False))(*arguments)) == 0
    with pytest.raises(InvalidArgumentError, match="needs check_vma=False"):
        jax.jit(spread())(*arguments)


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
