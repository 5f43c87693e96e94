"""Adds an adapter to its base's tensors on the host, a block of rows at a time as they are read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter, LowRank
from jaxllm.files.adapters.factors import Factors
from jaxllm.files.adapters.names import sort_tensors
from jaxllm.files.adapters.origins import Origin
from jaxllm.files.adapters.reading import check_matrices, find_wholes, read_factors
from jaxllm.files.adapters.targets import HEAD_PATH, Target, find_expert
from jaxllm.files.in_memory import as_array
from jaxllm.files.naming import Naming
from jaxllm.files.source import FACTORS
from jaxllm.files.tensors import (
    ALL_ROWS,
    StoredTensor,
    array_tensor,
    equal_on_host,
    is_float,
    some_of,
)

HEAD_WEIGHT = f"{HEAD_PATH}.weight"

_FLOAT64_BITS = 53
_ROWS_IN_FLOAT64 = 256  # of an exact product, at once


class Rounding(NamedTuple):
    """How the sums are made."""

    dtype: np.dtype | None  # without one, each keeps that of its base
    is_invariant: bool = False  # every process then gets the same bits


class Changes(NamedTuple):
    """What an adapter makes of its base. Every factor is on the host."""

    matrices: dict[str, LowRank]
    wholes: dict[str, StoredTensor]  # by plain name; they replace the base's before the sum
    unties: bool = False  # a head that was the embedding no longer is

    def as_tensors(self) -> list[StoredTensor]:
        """So that they reach other hosts and replicas as any update does."""
        tensors = list(self.wholes.values())
        for path, x in self.matrices.items():
            arrays = x._replace(b=x.b.astype(np.float32) * np.float32(x.scale)).arrays
            named = zip(FACTORS, arrays, strict=False)
            tensors += [array_tensor(path + role, array, "the adapter") for role, array in named]
        return tensors

    def lacking(self, base: Mapping[str, StoredTensor], naming: Naming) -> list[str]:
        """The adapted matrices that are not all there in floats."""
        found = dict.fromkeys(self.matrices, 0)
        for name, tensor in (dict(base) | self.wholes).items():
            if is_float(tensor) and (path := _path_of(name, naming.targets)) in found:
                found[path] += int(np.prod(tensor.shape))
        sizes = {x: np.prod([*naming.targets[x].stack, *naming.targets[x][:2]]) for x in found}
        return [path for path, size in found.items() if size != sizes[path]]

    def apply(
        self, base: Mapping[str, StoredTensor], naming: Naming, rounding: Rounding
    ) -> dict[str, StoredTensor]:
        """The tensors that change, by plain name."""
        changed = {name: replace(x, unmerged=base.get(name)) for name, x in self.wholes.items()}
        for name, tensor in (dict(base) | self.wholes).items():
            if (path := _path_of(name, naming.targets)) in self.matrices:
                factors, target = self.matrices[path], naming.targets[path]
                if piece := find_expert(name.removesuffix(".weight"), naming.targets):
                    rows = piece[1], target.rows_of(piece[2])
                    factors = _select(factors, piece[1], rows)
                    target = target._replace(num_experts=0, input_first=False)
                merged = _merged(tensor, factors, target, rounding)
                changed[name] = replace(merged, unmerged=base.get(name))
        return changed


def read_changes(source: Origin | Adapter, naming: Naming) -> Changes:
    if isinstance(source, Adapter):
        check_matrices(source.matrices, naming.targets)
        adapter, found = source, {}
    else:
        modules, others = sort_tensors(source.tensors, naming)
        factors = Factors(modules, naming.targets, source.config, source.scaling)
        found = find_wholes(others, source, naming)
        adapter = Adapter(read_factors(factors, source), b"")
    matrices = {path: x.upright() for path, x in adapter.on_host().matrices.items()}
    wholes = {name: _as_stored(name, x.tensor) for name, x in found.items()}
    if naming.plain_name(HEAD_WEIGHT) is None:  # it only embeds
        matrices.pop(HEAD_PATH, None)
        return Changes(matrices, wholes)
    if not any(x.startswith(HEAD_PATH) for x in naming.tied):
        return Changes(matrices, wholes)
    pair = f"{naming.embedding}.weight", HEAD_WEIGHT
    for name, other in (pair, pair[::-1]):
        if name in found and found[name].is_shared:
            wholes.setdefault(other, replace(wholes[name], name=other))
    embedding, head = matrices.get(naming.embedding), matrices.get(HEAD_PATH)
    if not (_are_equal(embedding, head) and _are_same(*map(wholes.get, pair))):
        return Changes(matrices, wholes, unties=True)
    matrices.pop(HEAD_PATH, None)
    wholes.pop(HEAD_WEIGHT, None)
    return Changes(matrices, wholes)


def changes_from(tensors: Mapping[str, StoredTensor], naming: Naming) -> Changes:
    """The inverse of `as_tensors`."""
    matrices = {}
    for path in dict.fromkeys(x.rpartition(".lora.")[0] for x in tensors if x.endswith(FACTORS)):
        a, b, magnitude = (tensors.get(path + role) for role in FACTORS)
        if not (a and b):
            raise InvalidArgumentError(f"{path} has only one of an adapter's two matrices")
        arrays: list[Any] = [x and np.asarray(x.read(ALL_ROWS)) for x in (a, b, magnitude)]
        matrices[path] = LowRank(arrays[0], arrays[1], 1.0, arrays[2])
    check_matrices(matrices, naming.targets)
    return Changes(matrices, {name: x for name, x in tensors.items() if not name.endswith(FACTORS)})


def quantized_error(paths: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"an adapter cannot be merged into quantized matrices, such as {some_of(paths)}. Start "
        "the base with enable_lora=True, and give the adapter as a lora_request"
    )


def _as_stored(name: str, tensor: Any) -> StoredTensor:
    if isinstance(tensor, StoredTensor):
        return replace(tensor, name=name)
    return array_tensor(name, as_array(name, tensor), "the adapter")


def _are_equal(first: LowRank | None, second: LowRank | None) -> bool:
    if first is None or second is None:
        return first is second
    is_plain = first.magnitude is None and first.scale == second.scale  # DoRA's axes differ
    return is_plain and np.array_equal(first.a, second.a) and np.array_equal(first.b, second.b)


def _are_same(first: StoredTensor | None, second: StoredTensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.read is second.read or equal_on_host(first, second)


def _path_of(name: str, targets: dict[str, Target]) -> str:
    """The path of the matrix that a plain name is all or a part of, if it is one."""
    module = name.removesuffix(".weight")
    return piece[0] if ".experts." in name and (piece := find_expert(module, targets)) else module


def _select(factors: LowRank, of_a: Any, of_b: Any) -> LowRank:
    magnitude = None if factors.magnitude is None else factors.magnitude[of_b]
    return LowRank(factors.a[of_a], factors.b[of_b], factors.scale, magnitude)


def _merged(
    base: StoredTensor, factors: LowRank, target: Target, rounding: Rounding
) -> StoredTensor:
    by_column = target.is_embedding and factors.magnitude is not None
    read = partial(_read_merged, base, factors, target, rounding)
    dtype = rounding.dtype or base.dtype
    in_parts = base.reads_in_parts and not by_column
    return replace(base, dtype=dtype, read=read, reads_in_parts=in_parts, on_device=False)


def _read_merged(
    base: StoredTensor, factors: LowRank, target: Target, rounding: Rounding, rows: slice
) -> np.ndarray:
    """The sum is made in float32, and rounded once."""
    values = np.array(base.read(rows), np.float32)
    if rows != ALL_ROWS:
        factors = _select(factors, rows if target.num_experts else ALL_ROWS, rows)
    a, b = (np.asarray(x, np.float32) for x in (factors.a, factors.b))
    matrix = values.mT if target.input_first else values  # a view
    multiply = _exact_product if rounding.is_invariant else np.matmul
    matrix += multiply(b * np.float32(factors.scale), a)
    if factors.magnitude is not None:
        axis = -2 if target.is_embedding else -1
        magnitude = np.expand_dims(np.asarray(factors.magnitude, np.float32), axis)
        matrix *= magnitude / np.linalg.norm(matrix, axis=axis, keepdims=True)
    return values.astype(rounding.dtype or base.dtype, copy=False)


def _exact_product(b: np.ndarray, a: np.ndarray) -> np.ndarray:
    """BLAS orders its sums by the number of its threads, so it gets sums that never round.

    Each row of `b` and column of `a` is first rounded to a fixed point, about as finely as a
    product in float32 would be.
    """
    bits = (_FLOAT64_BITS - (b.shape[-1] - 1).bit_length()) // 2
    b, a = _in_fixed_point(b, -1, bits), _in_fixed_point(a, -2, bits)
    product = np.empty((*b.shape[:-1], a.shape[-1]), np.float32)
    for start in range(0, b.shape[-2], _ROWS_IN_FLOAT64):
        rows = np.s_[..., start : start + _ROWS_IN_FLOAT64, :]
        product[rows] = b[rows] @ a
    return product


def _in_fixed_point(x: np.ndarray, axis: int, bits: int) -> np.ndarray:
    _, exponent = np.frexp(np.abs(x).max(axis, keepdims=True))
    return np.ldexp(np.rint(np.ldexp(x.astype(np.float64), bits - exponent)), exponent - bits)
