import jax
import jax.numpy as jnp
import pytest


@pytest.fixture
def interpreter(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import _mosaic

    # The interpreter has no wgmma from registers.
    def product(left, right):
        return jnp.dot(left[...], right[...], preferred_element_type=jnp.float32)

    monkeypatch.setattr(_mosaic, "product", product)
    monkeypatch.setattr(_mosaic, "add_product", lambda acc, *operands: acc + product(*operands))
    jax.clear_caches()
    with plgpu.force_gpu_interpret_mode():
        yield
    jax.clear_caches()
