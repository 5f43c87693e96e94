"""`offload` and `restore` on a trainer's pytrees."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm.runtime.memory import moves

SHARDED = """
import jax, jax.numpy as jnp, numpy as np, optax, jaxllm
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
specs = [jax.P("x", "y"), jax.P(None, "x"), jax.P()]
values = np.arange(32.0).reshape(4, 8)
params = [jax.device_put(values, jax.NamedSharding(mesh, spec)) for spec in specs]
tree = params, optax.adam(1.0).init(params)
step = jax.jit(lambda params, state: optax.adam(1.0).update(params, state))
step(*tree)
back = jaxllm.restore(jaxllm.offload(tree))
for old, new in zip(jax.tree.leaves(tree), jax.tree.leaves(back), strict=True):
    assert new.sharding == old.sharding
    np.testing.assert_array_equal(new, old)
step(*back)
assert step._cache_size() == 1
"""


def memory_kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)}


def test_every_kind_of_leaf_comes_back_as_it_was():
    shared, device = jnp.arange(5), jax.devices()[0]
    tree = {
        "twice": (shared, [shared]),
        "odd": [jnp.array([np.nan, -0.0], jnp.bfloat16), jnp.zeros((0, 3)), jnp.array(True)],
        "committed": jax.device_put((jnp.ones(2), jax.random.key(1), jnp.asarray(2.0)), device),
        "uncommitted": (jax.random.key(2), jnp.asarray(3.0)),
        "others": [None, "text", 7, np.ones(2)],
    }
    parked = jaxllm.offload(jaxllm.offload(tree))
    assert memory_kinds([parked[key] for key in ("twice", "odd", "committed")]) == {"pinned_host"}
    back = jaxllm.restore(jaxllm.restore(parked))
    assert back["twice"][0] is back["twice"][1][0]
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    for old, new in zip(jax.tree.leaves(tree), jax.tree.leaves(back), strict=True):
        if not isinstance(old, jax.Array):
            assert new is old
            continue
        assert (jax.typeof(new), new.sharding) == (jax.typeof(old), old.sharding)
        assert new.committed == old.committed
        raw = jax.random.key_data if not isinstance(old.dtype, np.dtype) else np.asarray
        assert np.asarray(raw(new)).tobytes() == np.asarray(raw(old)).tobytes()


def test_a_large_weakly_typed_array_moves_too():
    parked = jaxllm.offload(jnp.full(2000, 0.5))
    assert memory_kinds(parked) == {"pinned_host"}
    assert jaxllm.restore(parked).weak_type


def test_an_nnx_optimizer_trains_on_after_being_donated():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    gradients, before = nnx.grad(lambda model: model(jnp.ones(3)).sum())(model), model.bias[...]
    arrays = jax.tree.leaves(optimizer)
    parked = jaxllm.offload(optimizer, donate=True)
    assert all(array.is_deleted() for array in arrays)
    with pytest.raises(jaxllm.InvalidArgumentError, match="has been deleted"):
        jaxllm.offload(optimizer)
    jaxllm.restore(parked).update(model, gradients)
    np.testing.assert_allclose(model.bias[...], before - 0.1, atol=1e-5)


def test_without_host_memory_nothing_changes(monkeypatch):
    monkeypatch.setattr(moves, "available_host_bytes", lambda: 1000)
    array = jnp.ones(1000)
    with pytest.raises(jaxllm.EngineError, match=r"offload needs 4\.1 KiB of host memory"):
        jaxllm.offload(array, donate=True)
    assert array.sum() == 1000


@pytest.mark.slow
def test_shardings_survive_and_nothing_recompiles():
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=on_cpu, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
