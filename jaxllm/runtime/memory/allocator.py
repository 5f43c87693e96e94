"""The variables that choose JAX's GPU allocator, since its default never returns memory."""

import os

ALLOCATOR, PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"
# Given both, JAX falls back to the CPU. We set the older, which most scripts would set after us.
FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_OWN_FRACTION = "0.95"


def select_allocator() -> None:
    """Has an effect only before JAX starts its backend, and yields to the user's settings."""
    os.environ[ALLOCATOR] = chosen_allocator()
    if chosen_allocator() == "cuda_async":
        os.environ[PREALLOCATE] = os.environ.get(PREALLOCATE) or "false"
        if not any(map(os.environ.get, FRACTIONS)):
            os.environ[FRACTIONS[0]] = _OWN_FRACTION
    yield_memory_fraction()  # ours may come from a parent process
    # Pinned host memory stops at 64 GB by default. We check the host's real limits ourselves.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "4096")


def yield_memory_fraction() -> None:
    """Withdraws our memory fraction, if the user has since set the other variable."""
    if os.environ.get(FRACTIONS[1]) and os.environ.get(FRACTIONS[0]) == _OWN_FRACTION:
        del os.environ[FRACTIONS[0]]


def chosen_allocator() -> str:
    return os.environ.get(ALLOCATOR, "").lower() or "cuda_async"
