"""With batch invariance, a dense product or an adapter gives a token the same bits in any step."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from jaxllm.layers.activations import geglu, swiglu
from jaxllm.layers.deferred import Normed
from jaxllm.layers.linear import PRODUCT
from jaxllm.layers.mlp import GatedMLP
from pallas_kernels.dense_matmul import DenseInputs, dense_matmul, finish
from pallas_kernels.dense_matmul.ordered import in_trees
from pallas_kernels.grouped_matmul import group_by_expert, spread
from pallas_kernels.low_rank import Adapters, adapt, adapt_experts
from tests.kernels import common
from tests.kernels.common import (
    INVARIANT_BACKENDS,
    assert_lowers,
    assert_rows_close,
    count_changed,
    needs_mosaic,
    normal,
)
from tests.support.exhaustive import in_ci

PLAIN, HOPPER, PORTABLE = INVARIANT_BACKENDS
ON_THE_GPU = [pytest.param(HOPPER, id="hopper"), pytest.param(PORTABLE, id="portable")]


def assert_unchanged(changes):
    assert {case: count for case, count in changes.items() if count} == {}


def some_of(num_tokens, count):
    """Others each time, and in other places."""
    return np.random.default_rng(count).permutation(num_tokens)[:count]


class Product:
    """Float32 results show the last bits of a sum, which 16 bits would mostly hide."""

    def __init__(self, num_tokens, out_size, in_size, steps="", dtype="bfloat16", gating=None):
        draw = partial(normal, np.random.default_rng(in_size), dtype)
        x, weights = draw(num_tokens, in_size), draw(out_size, in_size, scale=in_size**-0.5)
        bias = draw(out_size) if "bias" in steps else None
        residual = draw(num_tokens, out_size) if "residual" in steps else None
        out_dtype = dtype if steps or gating else "float32"
        self.inputs = DenseInputs(x, weights, None, bias, residual, gating, out_dtype)

    def of(self, tokens):
        x, residual = self.inputs.x, self.inputs.residual
        return replace(
            self.inputs, x=x[tokens], residual=None if residual is None else residual[tokens]
        )

    def changes(self, backend, counts, row_counts=()):
        """Against all the tokens at once, whose values are checked."""
        inputs, run = self.inputs, jax.jit(partial(dense_matmul, backend=backend))
        whole, changes = np.asarray(run(inputs)), {}
        for count in counts:
            tokens = some_of(len(whole), count)
            changes[f"{count} tokens"] = count_changed(run(self.of(tokens)), whole[tokens])
        for count, num_rows in row_counts:
            tokens, rows = some_of(len(whole), count), some_of(whole.shape[1], num_rows)
            own = run(replace(self.of(tokens), weights=inputs.weights[rows]))
            changes[f"{count} by {num_rows}"] = count_changed(own, whole[tokens][:, rows])
        if inputs.bias is not None or inputs.residual is not None or inputs.gating:
            changes["apart"] = count_changed(jax.jit(partial(apart, backend))(inputs), whole)
        print(changes)
        assert_rows_close(
            whole, self.expected(), inputs.x.dtype.name, rounds=1 + bool(inputs.gating)
        )
        return changes

    def expected(self):
        inputs = jax.tree.map(np.float32, self.inputs)
        y = inputs.x @ inputs.weights.T + (0 if inputs.bias is None else inputs.bias)
        y = np.asarray(inputs.gating(*np.split(y, 2, axis=1))) if inputs.gating else y
        return y if inputs.residual is None else y + inputs.residual


def apart(backend, inputs):
    """As after an adapter that adds nothing."""
    y = dense_matmul(DenseInputs(inputs.x, inputs.weights), backend)
    return finish(y, inputs.bias, inputs.gating, inputs.residual, backend)


@pytest.mark.parametrize("dtype", in_ci(["float32"], ["bfloat16"]))
@pytest.mark.slow
def test_twins_product_depends_only_on_its_two_rows(dtype):
    problem = Product(40, 300, 1000, dtype=dtype)
    assert_unchanged(problem.changes(PLAIN, [1, 17], [(3, 1), (20, 30)]))


def test_without_invariance_the_twins_product_depends_on_the_shapes():
    changes = Product(40, 300, 1000, dtype="float32").changes(common.TWIN, [1], [(3, 1), (20, 30)])
    assert any(changes.values())


@pytest.mark.parametrize(("steps", "gating"), in_ci([("bias residual", None)], [("bias", geglu)]))
def test_twins_steps_after_the_product_round_alike(steps, gating):
    assert_unchanged(Product(20, 72, 50, steps, gating=gating).changes(PLAIN, [1]))


@pytest.mark.parametrize("dtype", in_ci(["float32"], ["bfloat16"]))
def test_twins_trees_for_a_gpu_match_numpy_in_any_tiles(dtype, monkeypatch):
    problem = Product(7, 11, 50, dtype=dtype)
    x, weights = problem.inputs.x, problem.inputs.weights
    whole = jax.jit(partial(in_trees))(x, weights)
    assert_rows_close(whole, problem.expected(), "float32")
    monkeypatch.setattr("pallas_kernels.dense_matmul.ordered._MAX_TERMS", 4 * 64)
    assert count_changed(jax.jit(partial(in_trees))(x, weights), whole) == 0


@needs_mosaic
@pytest.mark.parametrize(
    ("backend", "sizes"),
    in_ci(
        [
            (HOPPER, (250, 2880, 320, "bias residual")),
            (HOPPER, (1000, 2, 100, "", "float16", geglu)),
        ],
        [(HOPPER, (250, 5760, 320, "bias", "float16", geglu)), (PORTABLE, (250, 33, 100))],
    ),
)
@pytest.mark.slow
def test_kernels_lower(backend, sizes):
    assert_lowers(partial(dense_matmul, backend=backend), Product(*sizes).inputs)


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", in_ci([(136, 320, 320, "bias", "bfloat16", swiglu)], [(70, 24, 100, "bias residual")])
)
def test_interpreted_kernels_match_numpy(sizes, register_operands):
    problem = Product(*sizes)
    actual = dense_matmul(problem.inputs, replace(HOPPER, num_sms=2))
    assert_rows_close(actual, problem.expected(), "bfloat16", rounds=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "counts", "row_counts"),
    [
        ((1100, 4096, 2880), [1, 20, 64, 128, 256], [(1, 1), (1100, 1), (200, 32), (1100, 520)]),
        ((1000, 5760, 4096, "bias", "bfloat16", swiglu), [3, 64, 192], []),
        ((2000, 2880, 1024, "bias residual"), [8, 96, 384], []),
        ((520, 4224, 576, "", "float16", geglu), [2], []),
    ],
    ids=["float32", "gated", "residual", "float16"],
)
def test_hoppers_kernels_agree_on_the_gpu(sizes, counts, row_counts):
    assert_unchanged(Product(*sizes).changes(HOPPER, counts, row_counts))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype"), [(PORTABLE, "bfloat16"), (PLAIN, "float32")], ids=["portable", "plain"]
)
def test_other_products_agree_on_the_gpu(backend, dtype):
    assert_unchanged(Product(300, 1024, 2880, dtype=dtype).changes(backend, [1], [(40, 33)]))


class Adapter:
    """One adapter, which engines with other limits hold in other places among other adapters."""

    def __init__(self, num_tokens, parts, in_size, rank, dtype, num_experts=1):
        self.draw = draw = partial(normal, np.random.default_rng(rank), dtype)
        self.x, self.y = draw(num_tokens, in_size), draw(num_tokens, sum(parts), scale=0.1)
        self.a = draw(num_experts, len(parts), rank, in_size, scale=in_size**-0.5)
        self.b, self.parts = draw(num_experts, sum(parts), rank, scale=rank**-0.5), parts
        self.experts = np.arange(num_tokens, dtype=np.int32) % num_experts

    def held(self, ids, slot, num_slots, max_rank):
        """In the second of two layers."""
        (num_experts, out_size, rank), width = self.b.shape, num_slots * max_rank
        a = self.draw(2, *self.a.shape[:2], width, self.a.shape[3])
        b, first = self.draw(2, num_experts, out_size, width), slot * max_rank
        a[..., first : first + max_rank, :] = b[..., first : first + max_rank] = 0
        a[1, ..., first : first + rank, :], b[1, ..., first : first + rank] = self.a, self.b
        factors = np.ones((2, num_experts, 1 + num_slots, out_size), np.float32)
        return Adapters(a, b, factors, np.ones(1, np.int32), ids, self.parts, max_rank)

    def apply(self, backend, y, x, experts, adapters):
        if len(self.a) == 1:
            return adapt(y, x, adapters, backend)
        groups = group_by_expert(experts[:, None], len(self.a), backend)
        y, x = y[groups.tokens], spread(x, groups, backend)
        return adapt_experts(y, x, groups, adapters, backend)[groups.rows[:, 0]]

    def arrays(self, count, slot, num_slots, max_rank):
        """Every third token has another adapter, or none."""
        tokens = some_of(len(self.x), count)
        ids = np.where(np.arange(count) % 3 == 2, slot, 1 + slot).astype(np.int32)
        held = self.held(ids, slot, num_slots, max_rank)
        return tokens, ids == 1 + slot, (self.y[tokens], self.x[tokens], self.experts[tokens], held)

    def changes(self, backend, max_rank, cases):
        """Against all the tokens with one slot. A case has the arguments of `arrays`."""
        run, changes = jax.jit(partial(self.apply, backend)), {}
        alone = self.held(np.ones(len(self.x), np.int32), 0, 1, max_rank)
        whole = np.asarray(run(self.y, self.x, self.experts, alone))
        for case in cases:
            tokens, is_own, arrays = self.arrays(*case)
            changes[case] = count_changed(np.asarray(run(*arrays))[is_own], whole[tokens[is_own]])
        print(changes)
        assert_rows_close(whole[:40], self.expected(40), self.x.dtype.name)
        return changes

    def expected(self, count):
        x, y, a, b = (np.float32(own) for own in (self.x, self.y[:count], self.a, self.b))
        for token, expert in enumerate(self.experts[: len(y)]):
            pairs = zip(a[expert], np.split(b[expert], np.cumsum(self.parts)[:-1]), strict=True)
            y[token] += np.concatenate([up @ (down @ x[token]) for down, up in pairs])
        return y


@pytest.mark.parametrize(("parts", "num_experts"), in_ci([((20, 9), 1)], [((29,), 3)]), ids=str)
@pytest.mark.slow
def test_twins_adapter_does_not_depend_on_its_slot(parts, num_experts):
    adapter = Adapter(20, parts, 50, 11, "float32", num_experts)
    assert_unchanged(adapter.changes(PLAIN, 11, [(1, 1, 2, 12), (7, 3, 5, 23)]))


def test_without_invariance_the_twins_adapter_depends_on_the_step():
    changes = Adapter(20, (20, 9), 50, 11, "float32").changes(common.TWIN, 11, [(1, 1, 2, 12)])
    assert any(changes.values())


@pytest.mark.parametrize(
    "backend",
    [pytest.param(PLAIN, id="twin"), pytest.param(HOPPER, id="hopper", marks=pytest.mark.gpu)],
)
@pytest.mark.slow
def test_an_mlp_is_the_same_apart_fused_and_with_unused_slots(backend):
    adapter = Adapter(40, (128, 128), 64, 16, "bfloat16")
    x, up, down = adapter.x, adapter.draw(256, 64, scale=0.2), adapter.draw(64, 128)

    def run(form, x, up, down, slots):
        mlp = GatedMLP(64, 128, "bfloat16")
        mlp.backend = backend
        weights = {"gate_proj": up[:128], "up_proj": up[128:], "down_proj": down}
        if form != "apart":
            mlp.fuse()
            weights = {"fused_0": up, "down_proj": down}
        for name, weight in weights.items():
            getattr(mlp, name).weight, getattr(mlp, name).backend = nnx.Param(weight), backend
        if form == "slots":
            mlp.fused_0.adapters = nnx.data({PRODUCT: slots})
        return mlp(Normed(x, None)).onto(x)

    arrays = x, up, down, adapter.held(np.zeros(40, np.int32), 0, 2, 16)
    fused, *others = (jax.jit(partial(run, form))(*arrays) for form in ("fused", "apart", "slots"))
    assert [count_changed(other, fused) for other in others] == [0, 0]


@needs_mosaic
@pytest.mark.parametrize(
    ("num_experts", "case"), in_ci([(1, (1, 1, 8, 16))], [(1, (64, 1, 8, 48)), (3, (64, 1, 3, 12))])
)
def test_adapters_lower(num_experts, case):
    adapter = Adapter(64, (256,), 320, 12, "bfloat16", num_experts)
    assert_lowers(partial(adapter.apply, HOPPER), *adapter.arrays(*case)[2])


@needs_mosaic
@pytest.mark.slow
def test_interpreted_blocks_of_one_slot_match_numpy(register_operands):
    adapter = Adapter(8, (40, 24), 320, 16, "bfloat16")
    tokens, is_own, arrays = adapter.arrays(8, 1, 2, 16)
    actual = np.asarray(jax.jit(partial(adapter.apply, replace(HOPPER, num_sms=4)))(*arrays))
    assert_rows_close(actual[is_own], adapter.expected(8)[tokens[is_own]], "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ON_THE_GPU)
def test_an_adapter_does_not_depend_on_its_slot_on_the_gpu(backend):
    # Blocks of one slot, blocks of all slots, and too many ranks for those kernels.
    cases = [(1, 5, 8, 32), (1024, 2, 5, 48), (64, 7, 8, 64)]
    adapter = Adapter(1024, (1024, 1024), 2880, 24, "bfloat16")
    assert_unchanged(adapter.changes(backend, 32, cases[2 * backend.portable :]))


@pytest.mark.gpu
def test_an_adapter_of_experts_does_not_depend_on_its_slot_on_the_gpu():
    adapter = Adapter(256, (1024,), 2048, 12, "bfloat16", num_experts=4)
    assert_unchanged(adapter.changes(HOPPER, 12, [(2, 1, 3, 12), (64, 2, 4, 16)]))
