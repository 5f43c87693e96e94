"""Turns what a caller gives to `update_weights` into checked tensors."""

import os
import re
import sys
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.gguf.header import PART_SUFFIX
from jaxllm.files.local_files import local_path
from jaxllm.files.naming import Naming, without_variable_suffix
from jaxllm.files.source import TensorSource, array_tensor
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import quantized_formats

_EXPECTED = "a mapping or iterable of names and arrays, an NNX module or state, or a path"
_MAX_DEPTH = 32
_XLA_ALIGNMENT = 16
_TORCH_DTYPES = (
    *("float64", "float32", "float16", "bfloat16"),
    *("float8_e4m3fn", "uint8", "int8", "int32", "int64"),
)
_TORCH_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module)\.")


def prepare_update(weights: Any, naming: Naming) -> TensorSource | Path:
    """Call it on the caller's thread: torch's current stream and a generator's state are there.

    A path is left unopened, so that it holds what it does when the update's turn comes.
    """
    if isinstance(weights, str | os.PathLike):
        return _resolve(weights)
    named = list(_named_values(weights))
    if not named:
        raise InvalidArgumentError("the update is empty. Is it a generator that was used before?")
    if any(isinstance(x, jax.core.Tracer) for _, x in named):
        raise InvalidArgumentError("the weights are traced; call update_weights outside jax.jit")
    if any(isinstance(x, jax.Array) and not x.is_fully_addressable for _, x in named):
        named.sort(key=lambda pair: pair[0])  # or processes would gather parts of different ones
    wanted = ((name, value) for name, value in named if naming.plain_name(name) is not None)
    tensors = [array_tensor(name, _as_array(name, value), "the update") for name, value in wanted]
    source = TensorSource(tensors, naming)
    if isinstance(weights, nnx.Module | nnx.State):
        source.require_scales()
    if isinstance(weights, CausalLM) and naming.fields:
        _require_same_formats(weights, naming)
    return source


def _resolve(given: str | os.PathLike[str]) -> Path:
    """The parts of a split GGUF file lie beside its name, which in the hub's cache is a link."""
    path, link = local_path("weights", given), Path(os.path.expanduser(given))
    is_lost = PART_SUFFIX.search(link.name) and not PART_SUFFIX.search(path.name)
    return link.parent.resolve() / link.name if is_lost else path


def _require_same_formats(model: CausalLM, naming: Naming) -> None:
    for prefix, format_ in quantized_formats(model):
        if any(naming.fields.get(f"{prefix}.{field.name}") != field for field in format_.fields):
            raise InvalidArgumentError(f"{prefix} is quantized otherwise than in the engine")


def _named_values(weights: Any) -> Iterator[tuple[str, Any]]:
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
            name = _TORCH_WRAPPERS.sub("", name) if _is_torch(value) else name
            yield name, _snapshot(value) if is_one_pass else value


def _snapshot(value: Any) -> Any:
    if _is_torch(value):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _flatten(key: Any, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
    if isinstance(value, nnx.Variable):
        yield name, value.get_value()
    elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for inner_key, inner in value.items():
            for path, leaf in _flatten(inner_key, inner, depth + 1):
                yield without_variable_suffix(f"{name}.{path}"), leaf
    else:
        yield name, value


def _as_array(name: str, value: Any) -> np.ndarray | jax.Array:
    if _is_torch(value):
        return _from_torch(name, value)
    if not isinstance(value, np.ndarray | jax.Array):
        check.refuse(f"tensor {name!r}", "an array from JAX, NumPy or torch", value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if value.is_deleted():
        raise InvalidArgumentError(f"tensor {name!r} has been deleted, perhaps by donation")
    return value.astype(jnp.float32) if value.dtype == np.float64 else value


def _is_torch(value: Any) -> bool:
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
