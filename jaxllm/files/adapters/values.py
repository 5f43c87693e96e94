"""Reads the values of an adapter's tensor from a file, NumPy, JAX or torch."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Array
from jaxllm.files.in_memory import as_array, is_torch
from jaxllm.files.tensors import ALL_ROWS, SCALE_TYPES, StoredTensor, is_on_device


def floats(name: str, tensor: Any, arrange: Callable[[Any], Any] | None = None) -> Array:
    """In 16 or 32 bits. What is not on the device is copied, and must be finite."""
    if isinstance(tensor, jax.core.Tracer):
        raise InvalidArgumentError("the adapter is traced; give it outside jax.jit")
    if (
        isinstance(tensor, jax.Array)
        and _can_stay(tensor.sharding, tensor.dtype)
        and not tensor.is_deleted()
    ):
        return arrange(tensor) if arrange else tensor
    if is_torch(tensor):  # which arranges it without compiling anything
        tensor = tensor.detach()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
        tensor, arrange = arrange(tensor) if arrange else tensor, None
    elif isinstance(tensor, StoredTensor):
        _require_float(name, tensor.dtype)
        tensor = tensor.read(ALL_ROWS)
    values = as_array(name, tensor)
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        raise InvalidArgumentError(f"{name} is spread over several processes; gather it first")
    if values.dtype not in SCALE_TYPES:
        _require_float(name, values.dtype)
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    if isinstance(values, jax.Array) and is_on_device(values.sharding):
        return arrange(values) if arrange else values
    values = np.asarray(values)
    values = np.array(arrange(values) if arrange else values, order="C")
    if not np.isfinite(values).all():
        raise InvalidArgumentError(f"{name} has values that are not finite. Did training diverge?")
    return values


@lru_cache(maxsize=64)  # a trainer gives hundreds of arrays in each step
def _can_stay(sharding: jax.sharding.Sharding, dtype: np.dtype) -> bool:
    return dtype in SCALE_TYPES and sharding.is_fully_addressable and is_on_device(sharding)


def _require_float(name: str, dtype: Any) -> None:
    if not (isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)):
        raise InvalidArgumentError(f"{name} has a tensor of {dtype}, but must have only floats")
