"""A module that is sharded over a mesh gives what one on a single device does."""

from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

from jaxllm.weights import trainable
from jaxllm.weights.loader import WeightLoader
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import VARIANTS, VOCAB_SIZE, make_reference, make_variant
from tests.support.helpers import (
    assert_matches,
    generate,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.training import (
    assert_same_results,
    by_name,
    load,
    load_reference,
    logprobs_and_gradients,
    random_segment_ids,
    reference_results,
)

pytestmark = pytest.mark.slow

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"explicit": (EXPLICIT, EXPLICIT), "automatic": (AUTO, AUTO), "mixed": (EXPLICIT, AUTO)}
CASES = [("qwen3_moe", "explicit"), ("qwen3", "automatic")]
CASES = (
    [(x, kind) for x in VARIANTS for kind in KINDS if "wrap" not in x] if IS_EXHAUSTIVE else CASES
)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("fsdp", "tp"), KINDS[kind], devices=jax.devices("cpu"))


@pytest.mark.parametrize(("variant", "kind"), CASES)
def test_gradients_match_transformers_and_are_sharded_like_the_weights(variant, kind, tmp_path):
    reference, mesh, rng = make_variant(variant), make_mesh(kind), np.random.default_rng(0)
    model = load_reference(reference, tmp_path, mesh=mesh)
    batch = rng.integers(VOCAB_SIZE, size=(4, 30)), rng.standard_normal((4, 29), np.float32)
    batch += (random_segment_ids(rng, 4, 30),)
    with jax.set_mesh(mesh):
        tokens, weights, segment_ids = jax.device_put(batch, P("fsdp"))
        actual = logprobs_and_gradients(model, tokens, weights, segment_ids=segment_ids)
    assert_same_results(actual, reference_results(reference, *batch))
    for name, weight in by_name(model).items() if kind != "mixed" else ():
        assert actual[1][name].sharding.is_equivalent_to(weight.sharding, weight.ndim), name


@pytest.mark.parametrize("kind", KINDS if IS_EXHAUSTIVE else ["explicit"])
@pytest.mark.parametrize("is_set", [False, True])
def test_rows_that_do_not_divide_outside_jit(kind, is_set, tiny_folder):
    mesh, tokens = make_mesh(kind), np.arange(27).reshape(3, 1, 9)
    options = {"segment_ids": tokens % 9 > 1, "temperature": 0.5}
    expected = load(tiny_folder).token_logprobs(tokens, **options)
    with jax.set_mesh(mesh) if is_set else nullcontext():
        actual = load(tiny_folder, mesh=mesh).token_logprobs(tokens, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_module_that_the_caller_has_sharded(tiny_folder):
    mesh, model = jax.make_mesh((2,), ("fsdp",), devices=jax.devices("cpu")), load(tiny_folder)
    batch = np.arange(9)[None], np.ones((1, 8), np.float32)
    sharded = jax.device_put(model, NamedSharding(mesh, P("fsdp")))
    assert_same_results(*(logprobs_and_gradients(x, *batch) for x in (sharded, model)))


def test_inside_the_callers_own_shard_map(tmp_path):
    model = load_reference(make_variant("nemotron_h"), tmp_path)
    tokens, call = np.arange(36).reshape(4, 9), lambda model, x: model.token_logprobs(x)
    specs = {"in_specs": (P(), P("fsdp")), "out_specs": P("fsdp")}
    spread = jax.shard_map(call, mesh=make_mesh("automatic"), **specs)
    np.testing.assert_allclose(
        jax.jit(spread)(model, tokens), jax.jit(call)(model, tokens), atol=1e-4
    )


def test_no_device_ever_holds_the_model_and_an_engine_takes_it(tmp_path, tiny_folder, monkeypatch):
    reference, mesh, peaks, write = (
        make_reference("llama", seed=1),
        make_mesh("explicit"),
        [],
        WeightLoader.write,
    )

    def bytes_on_first(arrays):
        return sum(x.addressable_data(0).nbytes for x in arrays if x is not None)

    def measured(self, arrays, *arguments):
        write(self, arrays, *arguments)
        peaks.append(bytes_on_first(arrays))

    with monkeypatch.context() as patch:
        patch.setattr(trainable, "_BYTES_STAGED", 10_000)
        patch.setattr(WeightLoader, "write", measured)
        model = load_reference(reference, tmp_path, mesh=mesh)
    weights = jax.tree.leaves(nnx.state(model))
    whole = sum(x.nbytes for x in weights)
    assert bytes_on_first(weights) == sum(x.nbytes // (4 if x.ndim > 1 else 1) for x in weights)
    assert max(peaks) < 0.5 * whole
    with small_engine(tiny_folder, mesh=mesh, tensor_parallel_size=2) as llm:
        llm.update_weights(model)
        assert_matches(generate(llm, random_prompts(9)), partial(reference_logprobs, reference))
