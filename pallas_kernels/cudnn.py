"""Which inputs cuDNN's fused attention takes on this machine's GPU."""

import jax

_AMPERE, _HOPPER = 8.0, 9.0  # compute capabilities


def takes(q: jax.Array) -> bool:
    capability, dim = _compute_capability(), q.shape[-1]
    # JAX allows 256 on later cards too, where not every cuDNN has a backward pass for it.
    fits = dim % 8 == 0 and dim <= (256 if capability == _HOPPER else 128)
    return capability >= _AMPERE and q.dtype.itemsize == 2 and fits


def _compute_capability() -> float:
    """0 without an NVIDIA GPU. AMD's are names, such as "gfx942"."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return float(capability) if capability[:1].isdigit() else 0
