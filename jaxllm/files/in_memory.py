"""Finds the named arrays in what a caller holds: a mapping, pairs, or a module of NNX or torch."""

import re
import sys
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.naming import without_variable_suffix

_EXPECTED = "a mapping or iterable of names and arrays, an NNX module or state, or a path"
_MAX_DEPTH = 32
_XLA_ALIGNMENT = 16
_TORCH_DTYPES = (
    *("float64", "float32", "float16", "bfloat16"),
    *("float8_e4m3fn", "uint8", "int8", "int32", "int64"),
)
TORCH_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module)\.")


def named_values(weights: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(weights, nnx.Module | nnx.State):  # six times as fast as `nnx.state`
        name_of = partial(jax.tree_util.keystr, simple=True, separator=".")
        leaves = jax.tree.leaves_with_path(weights)
        weights = {without_variable_suffix(name_of(path)): leaf for path, leaf in leaves}
    elif callable(getattr(weights, "state_dict", None)):
        weights = weights.state_dict()
    if isinstance(weights, bytes) or hasattr(weights, "shape") or not isinstance(weights, Iterable):
        check.refuse("weights", _EXPECTED, weights)
    # Nothing is read until all is checked. By then a generator may have reused its buffer, freed
    # a gathered tensor, or unmerged an adapter.
    is_one_pass = not isinstance(weights, Mapping | Sequence | ItemsView)
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            check.refuse("each item of weights", "a name and an array", pair)
        for name, value in _flatten(*pair):
            name = TORCH_WRAPPERS.sub("", name) if is_torch(value) else name
            yield name, _snapshot(value) if is_one_pass else value


def _snapshot(value: Any) -> Any:
    if is_torch(value):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _flatten(key: Any, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
    if nnx.Variable in type(value).__mro__:  # `isinstance` is slow for it
        yield name, value.get_value()
    elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for inner_key, inner in value.items():
            for path, leaf in _flatten(inner_key, inner, depth + 1):
                yield without_variable_suffix(f"{name}.{path}"), leaf
    else:
        yield name, value


def as_array(name: str, value: Any) -> np.ndarray | jax.Array:
    if is_torch(value):
        return _from_torch(name, value)
    if not isinstance(value, np.ndarray | jax.Array):
        check.refuse(f"tensor {name!r}", "an array from JAX, NumPy or torch", value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if value.is_deleted():
        raise InvalidArgumentError(f"tensor {name!r} has been deleted, perhaps by donation")
    return value.astype(jnp.float32) if value.dtype == np.float64 else value


def is_torch(value: Any) -> bool:
    """Whoever has a tensor has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_torch(name: str, tensor: Any) -> np.ndarray | jax.Array:
    torch = sys.modules["torch"]
    if hasattr(tensor, "full_tensor") or tensor.is_meta or tensor.layout != torch.strided:
        raise InvalidArgumentError(
            f"tensor {name!r} is distributed, sparse or on the meta device; give its full value"
        )
    dtype_name, tensor = str(tensor.dtype).removeprefix("torch."), tensor.detach()
    check.choice(f"the dtype of tensor {name!r}", dtype_name, _TORCH_DTYPES)
    if tensor.is_cuda and jax.default_backend() == "gpu" and dtype_name != "int64":
        tensor = (tensor.float() if dtype_name == "float64" else tensor).contiguous()
        return jax.dlpack.from_dlpack(
            tensor.clone() if tensor.data_ptr() % _XLA_ALIGNMENT else tensor
        )
    as_integers = tensor.cpu().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return as_integers.numpy().view(jnp.dtype(dtype_name))  # NumPy lacks some of them
