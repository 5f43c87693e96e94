"""A digest of a function and all that it holds, which stands for its trace without tracing it.

Code counts by its name, so the versions of its packages must enter a key beside the digest.
"""

import enum
import hashlib
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, slice, range, type(...)})
_OWN_PACKAGES = ("jaxllm", "pallas_kernels")
_OPEN_PACKAGES = (*_OWN_PACKAGES, "flax")  # their objects keep all of their state in attributes
_KNOWN_PACKAGES = (*_OPEN_PACKAGES, "jax", "jaxlib", "numpy", "ml_dtypes", "builtins", "typing")


class UnknownValueError(Exception):
    """Something might decide the program in a way that the digest would miss."""


class Fingerprints:
    """It remembers each object, so none may change once it has been seen. For any thread."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        try:
            return self._digest(value)
        except RecursionError:
            raise UnknownValueError("an object that holds itself") from None

    def _digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, type):
            return _name_of(value)
        if (known := self._seen.get(id(value))) is None:
            parts = [_name_of(type(value)), *map(self._digest, self._parts(value))]
            digest = hashlib.sha256(repr(parts).encode()).hexdigest()
            known = self._seen[id(value)] = value, digest  # held, so that its id stays its own
        return known[1]

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case tuple() | list():
                return value
            case dict():
                return [x for item in value.items() for x in item]
            case set() | frozenset():
                return sorted(map(self._digest, value))
            case jax.ShapeDtypeStruct():
                return repr(value), value.weak_type
            case np.dtype():
                return [repr(value)]
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
            case enum.Enum():
                return [value.name]
            case jax.tree_util.PyTreeDef():
                return value.node_data(), *value.children()
            case partial():
                return value.func, value.args, value.keywords
            case MethodType():
                return value.__func__, value.__self__
            case CodeType():  # lambdas share a name
                return value.co_qualname, value.co_code, value.co_consts, value.co_names
            case FunctionType() if _package_of(value) in _OWN_PACKAGES:
                closure = [cell.cell_contents for cell in value.__closure__ or ()]
                defaults = value.__defaults__, value.__kwdefaults__
                return value.__module__, value.__code__, defaults, closure
        if callable(value) and _is_importable(value):
            return [_name_of(value)]
        if _package_of(type(value)) in _OPEN_PACKAGES:
            return [_attributes(value)]
        raise UnknownValueError(f"a {type(value).__module__}.{type(value).__qualname__}")


def _attributes(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
    own = {x: getattr(value, x) for x in slots if not x.startswith("__") and hasattr(value, x)}
    own |= getattr(value, "__dict__", {})
    return {x: own[x] for x in own if not isinstance(getattr(kind, x, None), cached_property)}


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_importable(code: Any) -> bool:
    module = sys.modules.get(getattr(code, "__module__", ""))
    return getattr(module, getattr(code, "__name__", ""), None) is code


def _name_of(code: Any) -> str:
    name = f"{code.__module__}.{getattr(code, '__qualname__', None) or code.__name__}"
    if "<locals>" in name or not (_package_of(code) in _KNOWN_PACKAGES or code is partial):
        raise UnknownValueError(name)
    return name
