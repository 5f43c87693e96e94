"""The JAX settings that jaxllm's own programs assume."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def default_tracing() -> Iterator[None]:
    """Restores the settings that decide a program's arithmetic, even inside a caller's trace."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
        jax.disable_jit(False),
    ):
        yield


@contextmanager
def default_jax_settings() -> Iterator[None]:
    """Restores all the settings for this thread, since a trainer may have changed them."""
    with (
        jax.set_mesh(None),
        default_tracing(),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
        jax.no_tracing(False),
        jax.debug_infs(False),  # a banned token's logit is -inf
        jax.debug_nans(False),  # NaN ends its own request, and free pages may hold it
    ):
        yield
