"""Attention among a picture's patches, against a whole score matrix."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.tower_attention import (
    MAX_WORKING_BYTES,
    TowerInputs,
    attend_fused,
    tower_attention,
    twin,
)
from tests.kernels.common import HOPPER, TWIN, assert_rows_close
from tests.support.pretend_cudnn import pretend_cudnn


def random_inputs(num_tiles, size, length, num_kv_heads=4, dim=8, dtype="float32"):
    """The padding is large, so that any of it in a real row shows."""
    rng = np.random.default_rng(size)
    shapes = [(num_tiles, size, count, dim) for count in (4, num_kv_heads, num_kv_heads)]
    q, k, v = map(rng.standard_normal, shapes)
    v[:, length or size :] *= 1000
    q, k, v = (x.astype(jnp.dtype(dtype)) for x in (q, k, v))
    return TowerInputs(q, k, v, length and np.int32(length), 2 * dim**-0.5)


def dense(inputs):
    q, k, v = (x[:, : inputs.length].astype(np.float64) for x in (inputs.q, inputs.k, inputs.v))
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    weights = np.exp(inputs.scale * np.einsum("tqhd,tkhd->thqk", q, k))
    return np.einsum("thqk,tkhd->tqhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(
    "attend",
    [partial(twin.attend, max_scores=2000), partial(attend_fused, implementation="xla")],
    ids=["twin", "fused"],
)
@pytest.mark.parametrize("sizes", [(1, 48, 31), (3, 37, None, 2), (2, 16, 1)], ids=str)
def test_real_patches_see_each_other_alone(attend, sizes):
    inputs = random_inputs(*sizes)
    out = np.asarray(jax.jit(attend)(inputs))
    assert np.isfinite(out).all()
    assert_rows_close(out[:, : inputs.length], dense(inputs), "float32")


def abstract_inputs(size, dim, dtype):
    q = jax.ShapeDtypeStruct((1, size, 16, dim), dtype)
    return TowerInputs(q, q, q, np.int32(1), 1.0)


def test_the_twin_never_holds_all_the_scores():
    inputs = abstract_inputs(2**16, 8, "float32")  # they would take 256 GiB
    memory = jax.jit(twin.attend).lower(inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < MAX_WORKING_BYTES + 4 * memory.output_size_in_bytes


def uses_cudnn(dim, dtype="bfloat16", capability=9.0, backend=HOPPER, platform="cuda"):
    with pretend_cudnn(capability):
        attend = jax.jit(lambda inputs: tower_attention(inputs, backend))
        traced = attend.trace(abstract_inputs(577, dim, dtype))
        return "__cudnn$fmha" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_cudnn_takes_what_it_can():
    assert all(map(uses_cudnn, (64, 72, 80, 88)))
    assert uses_cudnn(72, "float16", capability=8.0)
    assert not uses_cudnn(36)
    for other in {"dtype": "float32"}, {"capability": 7.5}, {"backend": TWIN}, {"platform": "cpu"}:
        assert not uses_cudnn(72, **other)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1024, None, 4, 64, "float16"),
        (1, 4096, 3001, 4, 72, "bfloat16"),
        (1, 1536, 4, 2, 80, "bfloat16"),
        (3, 577, None, 4, 88, "bfloat16"),
    ],
    ids=str,
)
def test_cudnn_on_a_gpu(sizes):
    inputs = random_inputs(*sizes)
    compiled = jax.jit(partial(tower_attention, backend=HOPPER)).lower(inputs).compile()
    assert "__cudnn$fmha" in compiled.as_text()
    wide = replace(inputs, **{name: getattr(inputs, name).astype(np.float32) for name in "qkv"})
    out, expected = np.asarray(compiled(inputs), np.float32), np.asarray(jax.jit(twin.attend)(wide))
    assert np.isfinite(out).all()
    assert_rows_close(out[:, : inputs.length], expected[:, : inputs.length], sizes[-1])
