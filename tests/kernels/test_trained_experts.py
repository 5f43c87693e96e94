"""A trainer's layer of experts, against one that runs every expert on every token."""

import math
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.experts import Stage
from pallas_kernels.trained_experts import run_trained_experts
from tests.kernels.common import normal
from tests.support.training import relative_error


def gating(gate, up):
    return jnp.tanh(gate) * up


def in_tiles(ids, x, shares, up, bias, down):
    stages = Stage(up, bias, gating), Stage(down, None, None)
    return run_trained_experts(x, ids, shares, stages, weighs_input=False)


def all_experts(ids, x, shares, up, bias, down):
    hidden = gating(*(jnp.einsum("tk,epnk->pten", x, up) + bias.swapaxes(0, 1)[:, None]))
    weights = (jax.nn.one_hot(ids, len(up)) * shares[..., None]).sum(axis=1)
    return jnp.einsum("ten,ekn,te->tk", hidden, down[:, 0], weights)


@partial(jax.jit, static_argnums=0)
def with_gradients(function, ids, cotangent, *arrays):
    with jax.default_matmul_precision("highest"):
        out, backward = jax.vjp(partial(function, ids), *arrays)
        return out, *backward(cotangent)


def shapes(num_tokens, num_experts, num_choices, size, width):
    by_token = [(num_tokens, size)] * 2 + [(num_tokens, num_choices)]
    by_expert = (2, width, size), (2, width), (1, size, width)
    return by_token + [(num_experts, *shape) for shape in by_expert]


@pytest.mark.parametrize("counts", [(1, 16, 3), (77, 9, 2), (1500, 2, 1)], ids=str)
def test_twin_takes_even_and_skewed_loads(counts):
    num_tokens, num_experts, num_choices = counts
    for seed, skew in enumerate([0, 0, 1, 1, 100]):
        rng = np.random.default_rng(seed)
        scores = rng.gumbel(size=(num_tokens, num_experts)) + skew * rng.normal(size=num_experts)
        ids = np.argsort(scores)[:, :num_choices]
        arrays = [normal(rng, "float32", *shape) for shape in shapes(*counts, 6, 5)]
        results = (with_gradients(f, ids, *arrays) for f in (in_tiles, all_experts))
        assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize("num_tokens", [4, 8192])
def test_both_passes_cost_only_the_experts_in_use(num_tokens):
    """Tiles may double the work, and the backward pass recomputes the forward one."""

    def flops(jaxpr):
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                (axes, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
                total += 2 * equation.outvars[0].aval.size * depth
            for inner in equation.params.values():
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    total += flops(inner) * equation.params.get("length", 1)
        return total

    arrays = [jax.ShapeDtypeStruct(x, "float32") for x in shapes(num_tokens, 128, 8, 2048, 768)]
    ids = jax.ShapeDtypeStruct((num_tokens, 8), "int32")
    forward = 2 * num_tokens * 8 * 3 * 2048 * 768
    assert 3 * forward <= flops(with_gradients.trace(in_tiles, ids, *arrays).jaxpr) <= 8 * forward


def test_no_array_of_all_tiles_starts_as_zeros():
    """For a GPU, XLA would make those of every layer at once: 0.75 GiB each at these sizes."""

    def from_zeros(jaxpr):
        for equation in jaxpr.eqns:
            name, sizes = equation.primitive.name, [x.aval.size for x in equation.outvars]
            if name == "scan":  # whose stacked results have one more axis than the body's
                inner = equation.params["jaxpr"].jaxpr.outvars
                yield from (n for n, x in zip(sizes, inner, strict=True) if n != x.aval.size)
            elif name.startswith("scatter"):
                yield from sizes
            else:
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from from_zeros(inner)

    arrays = [jax.ShapeDtypeStruct(x, "float32") for x in shapes(8192, 128, 8, 2048, 768)]
    ids = jax.ShapeDtypeStruct((8192, 8), "int32")
    traced = with_gradients.trace(in_tiles, ids, *arrays)
    of_pairs, of_tiles = 8192 * 8 * 2048, 2 * 8192 * 8 * 2048
    assert not {of_pairs, of_tiles} & set(from_zeros(traced.jaxpr))
    # Only XLA drops the copy of all tiles that JAX would keep for each of the eight passes.
    assert "[8,8,32,512,2048]" not in traced.lower().compile().as_text()
