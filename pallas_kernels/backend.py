"""The choice between the Mosaic GPU kernels and their twins."""

import os
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MIN_MOSAIC_JAX = (0, 11, 2)
AMPERE, HOPPER = 8.0, 9.0  # compute capabilities
_FORCE_PORTABLE = "_JAXLLM_PORTABLE_KERNELS"  # set to 1, to test and time them on Hopper
# One page is one wgmma tile of keys, and one 128-byte swizzle is 64 channels.
MOSAIC_PAGE_SIZE = 64
MOSAIC_CHANNEL_MULTIPLE = 64
MOSAIC_PART_DIM = 256  # wider heads are cut into equal parts

Operation = Literal[
    "paged_attention",
    "grouped_matmul",
    "packed_matmul",
    "routing",
    "recurrence",
    "causal_conv",
    "rms_norm",
]


@dataclass(frozen=True)
class Backend:
    """Which implementation runs. Hashable, so that it can be a static argument."""

    mosaic: bool = False
    num_sms: int = 0
    reason: str = field(default="", compare=False)
    portable: bool = False  # the kernels that need neither wgmma nor TMA, in place of Hopper's
    twins: tuple[Operation, ...] = ()  # whose kernels failed their check on this GPU
    fp8_activations: bool = False  # for weights that declare them; only Hopper has the kernels
    invariant: bool = False  # a token's bits do not depend on the rest of its step

    def has_kernel(self, operation: Operation) -> bool:
        return self.mosaic and operation not in self.twins

    @property
    def page_size(self) -> int:
        return MOSAIC_PAGE_SIZE if self.mosaic else 16

    def __str__(self) -> str:
        if not self.mosaic:
            return f"plain JAX ({self.reason})"
        twins = f" (plain JAX for {', '.join(self.twins)})" if self.twins else ""
        return f"{'portable ' * self.portable}Mosaic GPU kernels{twins}"


def choose_backend(device: jax.Device, dtype: DTypeLike, invariant: bool = False) -> Backend:
    """The kernels where they can run; otherwise the twins, with the reason.

    A portable backend is for an untested GPU: try it with `probes.failures` before use.
    """
    backend = _fastest_backend(device, dtype)
    # Only larger steps would round their activations to FP8.
    return replace(backend, invariant=True, fp8_activations=False) if invariant else backend


def compute_capability(device: jax.Device) -> float:
    """0 for anything but an NVIDIA GPU. AMD's are names, such as "gfx942"."""
    capability = getattr(device, "compute_capability", "")
    return float(capability) if capability[:1].isdigit() else 0


def _fastest_backend(device: jax.Device, dtype: DTypeLike) -> Backend:
    if device.platform != "gpu":
        return Backend(reason="no GPU")
    if (capability := compute_capability(device)) < AMPERE:
        return Backend(reason=f"the kernels need NVIDIA Ampere or newer, not {device.device_kind}")
    if jax.__version_info__ < MIN_MOSAIC_JAX:
        needed = ".".join(map(str, MIN_MOSAIC_JAX))
        return Backend(reason=f"the kernels need JAX {needed} on Python 3.12, or newer")
    if jnp.dtype(dtype).itemsize != 2:
        return Backend(reason="the kernels need bfloat16 or float16")
    portable = capability != HOPPER or os.environ.get(_FORCE_PORTABLE) == "1"
    return Backend(True, device.core_count, portable=portable, fp8_activations=not portable)
