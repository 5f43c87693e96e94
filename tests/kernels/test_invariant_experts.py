"""On an invariant backend, packed matmuls, routers and experts give a token the same bits anywhere.

Each check lists all the token counts that differ.
"""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.layers.activations import geglu, squared_relu, swiglu
from jaxllm.layers.quantized.offsets import PackedWithOffsets, multiply_packed
from jaxllm.models.families.gpt_oss import ClippedSwiGLU
from pallas_kernels.experts import Stage, run_experts
from pallas_kernels.low_rank import Adapters
from pallas_kernels.packed_matmul import PackedInputs
from pallas_kernels.top_k import TopKInputs, probabilities, top_k
from tests.kernels import common
from tests.kernels.common import (
    INVARIANT_BACKENDS,
    assert_lowers,
    assert_rows_close,
    count_changed,
    needs_mosaic,
    normal,
)
from tests.kernels.packed_cases import FORMS, random_packed
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci

TWIN, HOPPER, PORTABLE = INVARIANT_BACKENDS
KERNELS = {"hopper": HOPPER, "portable": PORTABLE}
# Form, hidden size, width, parts, activation, bias.
LAYERS = {
    "qwen3.6": ("fp8-blocks", 2048, 512, 2, swiglu, False),
    "qwen3.6-bfloat16": (None, 2048, 512, 2, swiglu, False),
    "gemma4": ("fp8-rows", 2816, 704, 2, geglu, False),
    "gemma4-bfloat16": (None, 2816, 704, 2, geglu, True),
    "gpt-oss": ("mxfp4", 2880, 576, 2, ClippedSwiGLU(1.702, 7), True),
    "nemotron": ("nvfp4", 2688, 448, 1, squared_relu, False),
}


class Tokens:
    """`apply(backend, *by_token, *shared)` gives a row for each token."""

    def run(self, backend, tokens=slice(None)):
        arrays = (array[tokens] for array in self.by_token)
        return np.asarray(jax.jit(partial(self.apply, backend))(*arrays, *self.shared))

    def differences(self, backend, counts, whole=None):
        """By count, how many values change in steps of random tokens."""
        whole, rng = self.run(backend) if whole is None else whole, np.random.default_rng(0)
        step, shared, found = jax.jit(partial(self.apply, backend)), jax.device_put(self.shared), {}
        for count in counts:
            for _ in range(max(1, 24 // count)):
                tokens = rng.permutation(len(whole))[:count]
                own = step(*(array[tokens] for array in self.by_token), *shared)
                if changed := count_changed(own, whole[tokens]):
                    found[count] = found.get(count, 0) + changed
        return found

    def check(self, backend, counts, dtype="bfloat16", rounds=1):
        whole = self.run(backend)
        assert self.differences(backend, counts, whole) == {}
        assert_rows_close(whole[:40], self.expected(slice(40)), dtype, rounds)

    def lower(self, backend):
        assert_lowers(partial(self.apply, backend), *self.by_token, *self.shared)


class Matmul(Tokens):
    """In float32, whose last bits show what bfloat16 would mostly hide."""

    def __init__(self, form, num_tokens, out_size, in_size, dtype="bfloat16", out_dtype="float32"):
        rng, self.out_dtype = np.random.default_rng(1), out_dtype
        has_offsets = form == "q4_1"
        weights, self.values = random_packed("int4" if has_offsets else form, (out_size, in_size))
        if has_offsets:
            offsets = normal(rng, "float16", *weights.scales.shape, scale=0.004)
            self.values += offsets.T.repeat(128, axis=1) + 8 * np.float32(weights.scales.T).repeat(
                128, axis=1
            )
            fields = vars(weights) | {"encoding": replace(weights.encoding, zero=0)}
            weights = PackedWithOffsets(**fields, offsets=offsets)
        self.by_token, self.shared = [normal(rng, dtype, num_tokens, in_size)], [weights]

    def apply(self, backend, x, weights):
        return multiply_packed(PackedInputs(x, weights, self.out_dtype), backend)

    def expected(self, tokens):
        return self.by_token[0][tokens].astype(np.float32) @ self.values.T


class Layer(Tokens):
    """Four experts, of which a token takes three."""

    def __init__(self, num_tokens, form, hidden, width, parts, activation, bias, dtype="bfloat16"):
        rng, self.activations, self.values = np.random.default_rng(1), (activation, None), []
        self.shared = []
        for shape in ((4, parts, width, hidden), (4, 1, hidden, width)):
            if form:
                weights, values = random_packed(form, shape)
            else:
                weights = values = normal(rng, dtype, *shape, scale=shape[3] ** -0.5)
            self.shared.append((weights, normal(rng, dtype, *shape[:3]) if bias else None))
            self.values.append(values.astype(np.float32))
        ids = rng.random((num_tokens, 4)).argsort()[:, :3].astype(np.int32)
        x = normal(rng, dtype, num_tokens, hidden, scale=hidden**-0.5 / self.values[0].std())
        self.by_token = x, ids, rng.random(ids.shape, np.float32)

    def apply(self, backend, x, ids, shares, *arrays):
        stages = [Stage(*own, f) for own, f in zip(arrays, self.activations, strict=True)]
        return run_experts(x, ids, shares, stages, backend)

    def expected(self, tokens):
        x, ids, shares = (array[tokens] for array in self.by_token)
        y = x.astype(np.float32)[None]
        for values, (_, bias), f in zip(self.values, self.shared, self.activations, strict=True):
            parts = y[:, None] @ values.mT
            parts += 0 if bias is None else bias[:, :, None].astype(np.float32)
            y = np.asarray(jax.jit(f)(*parts.swapaxes(0, 1))) if f else parts[:, 0]
        return (y[ids, np.arange(len(x))[:, None]] * shares[..., None]).sum(axis=1)


class AdaptedLayer(Layer):
    """Tokens take no adapter, one that leaves the experts alone, or one that changes them."""

    def __init__(self, num_tokens, *sizes, rank):
        super().__init__(num_tokens, *sizes)
        rng, dtype = np.random.default_rng(2), self.by_token[0].dtype
        self.by_token += (rng.integers(3, size=num_tokens, dtype=np.int32),)
        for values in self.values:
            _, parts, out_size, in_size = values.shape
            a = normal(rng, dtype, 1, 4, 1, 2 * rank, in_size, scale=in_size**-0.5)
            b = normal(rng, dtype, 1, 4, parts * out_size, 2 * rank, scale=0.1)
            b[..., :rank] = 0
            factors, layer = np.ones((1, 4, 3, parts * out_size), "f4"), np.zeros(1, "i4")
            self.shared.append(Adapters(a, b, factors, layer, None, (b.shape[2],), rank))

    def apply(self, backend, x, ids, shares, slots, *arrays):
        stages = [Stage(*own, f) for own, f in zip(arrays[:2], self.activations, strict=True)]
        adapters = [replace(own, ids=slots) for own in arrays[2:]]
        return run_experts(x, ids, shares, stages, backend, adapters=adapters)

    def check(self, backend, counts):
        whole, (*by_token, slots) = self.run(backend), self.by_token
        base = jax.jit(partial(super().apply, backend))(*by_token, *self.shared[:2])
        np.testing.assert_array_equal((whole != base).any(axis=1), slots == 2)
        assert self.differences(backend, counts, whole) == {}


class Router(Tokens):
    """A row has the experts, their weights, and all the probabilities. Logits tie, even at -0."""

    shared = ()

    def __init__(self, num_tokens, num_experts, num_choices):
        rng, self.num_choices = np.random.default_rng(1), num_choices
        logits = normal(rng, "float32", num_tokens, num_experts, scale=2) - 4
        self.by_token = [np.where(logits > -1, np.round(logits / 2), logits)]

    def apply(self, backend, logits):
        route = top_k(TopKInputs(logits, self.num_choices, softmax=True), backend)
        return jnp.concatenate([route[0] / 1024, route[1], probabilities(logits, backend)], axis=1)

    def expected(self, tokens):
        logits = self.by_token[0][tokens].astype(np.float64)
        order = np.argsort(-logits, kind="stable")[:, : self.num_choices]
        terms = np.exp(np.take_along_axis(logits, order, axis=1)), np.exp(logits)
        return np.hstack([order / 1024, *(x / x.sum(axis=1, keepdims=True) for x in terms)])


@pytest.mark.parametrize("dtype", in_ci(["float32"], ["bfloat16"]))
@pytest.mark.parametrize("form", [*FORMS, "q4_1"] if IS_EXHAUSTIVE else ["fp8-blocks"])
def test_twin_matmul_is_invariant(form, dtype):
    problem = Matmul(form, 70, 24, 512, dtype)
    problem.check(TWIN, (1, 19), dtype)
    assert problem.differences(common.TWIN, (1,))


@pytest.mark.parametrize("dtype", in_ci(["float32"], ["bfloat16", "float16"]))
@pytest.mark.parametrize("name", LAYERS if IS_EXHAUSTIVE else ["gemma4-bfloat16"])
@pytest.mark.slow
def test_twin_experts_are_invariant(name, dtype):
    form, _, _, *rest = LAYERS[name]
    problem = Layer(50, form, 256, 48, *rest, dtype)
    problem.check(TWIN, (1, 3, 9) if IS_EXHAUSTIVE else (1,), dtype, rounds=2)
    assert dtype != "float32" or problem.differences(common.TWIN, (1,))


@pytest.mark.slow
def test_twin_experts_keep_their_bits_beside_adapters():
    AdaptedLayer(20, None, 32, 24, 2, swiglu, True, rank=4).check(TWIN, in_ci([], [1, 7]))


@pytest.mark.slow
def test_twin_router_is_invariant_whether_it_sorts_or_compares():
    problem = Router(300, 128, 6)
    problem.check(TWIN, (1, 3), "float32")
    assert problem.differences(common.TWIN, (3,))


@needs_mosaic
@pytest.mark.parametrize("backend", KERNELS.values(), ids=KERNELS)
def test_kernels_lower_for_cuda(backend):
    Matmul("q4_1", 1100, 64, 128).lower(backend)


@cache
def matmul_for_gpu(*sizes):
    return Matmul(*sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS.values(), ids=KERNELS)
def test_fp8_matmul_is_invariant(backend):
    """On Hopper, these take one tile or several, and the whole takes the persistent kernel."""
    counts = (1, 24, 256, 600) if backend is HOPPER else (1, 256)
    matmul_for_gpu("fp8-blocks", 2048, 2048, 4096).check(backend, counts)


@pytest.mark.gpu
def test_wide_fp8_matmul_is_invariant():
    Matmul("fp8-rows", 300, 25_408, 384, out_dtype="bfloat16").check(HOPPER, (3, 128))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("form", [*FORMS, "q4_1"] if IS_EXHAUSTIVE else ["nvfp4", "q4_k", "q4_1"])
def test_packed_matmul_is_invariant(form, backend):
    matmul_for_gpu(form, 1500, 1088, 1280).check(backend, (2, 100) if IS_EXHAUSTIVE else (2,))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("name", LAYERS if IS_EXHAUSTIVE else list(LAYERS)[::3])
def test_experts_are_invariant(name, backend):
    """Tiles have 128 rows for all the tokens, and 8 to 64 for these."""
    counts = (1, 5, 12, 20, 40) if IS_EXHAUSTIVE else (1, 12)
    Layer(1400, *LAYERS[name]).check(backend, counts, rounds=2)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", in_ci([8], [32]))
def test_experts_keep_their_bits_beside_adapters(rank):
    AdaptedLayer(100, "fp8-blocks", 512, 256, 2, swiglu, False, rank=rank).check(HOPPER, (1,))


@pytest.mark.gpu
def test_router_is_invariant():
    Router(1000, 256, 8).check(HOPPER, (1, 7), "float32")
