"""Which inputs cuDNN's fused attention takes on this machine's GPU."""

import jax

from pallas_kernels.backend import AMPERE, HOPPER, compute_capability


def takes(q: jax.Array) -> bool:
    capability, dim = _compute_capability(), q.shape[-1]
    # JAX allows 256 on later cards too, where not every cuDNN has a backward pass for it.
    fits = dim % 8 == 0 and dim <= (256 if capability == HOPPER else 128)
    return capability >= AMPERE and q.dtype.itemsize == 2 and fits


def _compute_capability() -> float:
    return compute_capability(jax.local_devices()[0])
