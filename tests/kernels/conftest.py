import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.rounding import rounded


@pytest.fixture
def routing_twins(monkeypatch):
    """The routing kernels give each thread its own scalars, which only a GPU can."""
    monkeypatch.setattr("pallas_kernels.top_k._MAX_CHOICES", 0)
    monkeypatch.setattr("pallas_kernels.grouped_matmul.groups._MAX_KERNEL_PAIRS", 0)


@pytest.fixture
def interpreter(routing_twins, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import _inline, _mosaic, _overlap

    # The interpreter has no wgmma from registers.
    def product(left, right):
        return jnp.dot(left[...], right[...], preferred_element_type=jnp.float32)

    def product_during(left, right, work):
        return add_product_during(0, left, right, work)

    def add_product_during(acc, left, right, work):
        result = work()
        return acc + product(left, right), result

    monkeypatch.setattr(_inline, "fma", lambda a, b, c, layout: rounded(a * b) + c)
    monkeypatch.setattr(_mosaic, "product", product)
    monkeypatch.setattr(_mosaic, "add_product", lambda acc, *operands: acc + product(*operands))
    monkeypatch.setattr(_overlap, "product_during", product_during)
    monkeypatch.setattr(_overlap, "add_product_during", add_product_during)
    jax.clear_caches()
    with plgpu.force_gpu_interpret_mode():
        yield
    jax.clear_caches()


@pytest.fixture
def register_operands(interpreter, monkeypatch):
    """The interpreter, with a wgmma's left operand passed through shared memory."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels import _mosaic

    def start_product(acc, left, right):
        def through(buffer):
            buffer[...] = left[...]
            plgpu.commit_smem()
            plgpu.wgmma(acc, buffer, right)
            plgpu.wgmma_wait(0)

        pl.run_scoped(through, _mosaic.swizzled(left.dtype, *left.shape))

    monkeypatch.setattr(_mosaic, "start_product", start_product)
