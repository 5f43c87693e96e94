"""Reads an adapter from wherever a caller has it."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.adapters import origins, trainers
from jaxllm.files.adapters.adapter import Adapter, LowRank
from jaxllm.files.adapters.factors import Factors
from jaxllm.files.adapters.names import WRAPPED, plain_name, sort_tensors, unwrapped, warn_left_out
from jaxllm.files.adapters.origins import Origin
from jaxllm.files.adapters.targets import HEAD_PATH, Target
from jaxllm.files.naming import Naming
from jaxllm.files.storage.stamps import changed_file
from jaxllm.files.tensors import some_of


class Whole(NamedTuple):
    """A tensor of the model itself that came with an adapter."""

    name: str  # as the adapter spells it
    tensor: Any
    is_shared: bool  # a tied embedding and head both have it


def read_adapter(source: Any, naming: Naming, max_rank: int | None = None) -> Adapter:
    """Checks it against the model that `naming` describes. Call it on the caller's thread.

    `source` is a PEFT folder or hub id, a PEFT model, an NNX module or state, or a pair of tensors
    and their config. An `Adapter` is checked and returned.
    """
    if isinstance(source, Adapter):
        check_matrices(source.matrices, naming.targets)
        _check_rank({path: x.rank for path, x in source.matrices.items()}, max_rank)
        return source
    if not isinstance(source, str | os.PathLike):
        return _read(trainers.from_memory(source, naming), naming, max_rank)
    folder = origins.find_adapter_folder(source)
    with origins.blaming(folder):
        return _read(origins.from_folder(folder), naming, max_rank)


def _read(origin: Origin, naming: Naming, max_rank: int | None) -> Adapter:
    modules, others = sort_tensors(origin.tensors, naming)
    factors = Factors(modules, naming.targets, origin.config, origin.scaling)
    wholes = {} if origin.holds_base else find_wholes(others, origin, naming)
    # PEFT saves an adapted embedding or head whole too, though it has not trained it.
    if trained := [x.name for x in wholes.values() if not x.name.endswith(f"{WRAPPED}.weight")]:
        raise InvalidArgumentError(
            f"it replaces {some_of(trained)} whole, as modules_to_save and bias do, and one "
            "request cannot have such tensors of its own. Merge it, with LLM(its folder) or "
            "update_weights"
        )
    _check_rank(factors.ranks, max_rank)
    matrices = read_factors(factors, origin)
    return Adapter(matrices, _digest(matrices))


def read_factors(factors: Factors, origin: Origin) -> dict[str, LowRank]:
    matrices = factors.read()
    if file := changed_file(origin.stamps or {}):
        raise CheckpointError(f"{file} changed while it was read; load the adapter again")
    return matrices


def find_wholes(others: Mapping[str, Any], origin: Origin, naming: Naming) -> dict[str, Whole]:
    """By plain name."""
    wholes, config, left_out = {}, origin.config, list[str]()
    for name, tensor in others.items():
        if not (plain := plain_name(unwrapped(name), naming)):
            left_out.append(name)
            continue
        target = naming.targets.get(plain.removesuffix(".weight"))
        is_matrix = target and plain.endswith(".weight")
        shape = target[:2] if target and is_matrix else naming.shape_of(plain)
        if shape is None:
            raise InvalidArgumentError(f"it holds {name!r:.200}, which the model has no place for")
        if tuple(tensor.shape) != shape:
            is_vocabulary = plain in (f"{naming.embedding}.weight", f"{HEAD_PATH}.weight")
            hint = ". If tokens were added, load it as a model of its own" * is_vocabulary
            raise InvalidArgumentError(
                f"{name!r} has shape {tuple(tensor.shape)}, but the model's has {shape}{hint}"
            )
        is_own = config.saves_module(unwrapped(name).rpartition(".")[0])
        wholes[plain] = Whole(name, tensor, config.ties_weights or not is_own)
    if left_out:
        warn_left_out(some_of(left_out))
    return wholes


def check_matrices(matrices: Mapping[str, LowRank], targets: Mapping[str, Target]) -> None:
    if not matrices:
        raise InvalidArgumentError("there are no LoRA matrices")
    for path, x in matrices.items():
        if not (target := targets.get(path)):
            raise InvalidArgumentError(f"{path} is adapted, but the model has no such matrix")
        rank, step = x.rank if x.a.ndim > 1 else 0, -1 if x.is_transposed else 1
        norms = (target.in_size if target.is_embedding else target.out_size,)
        sizes = (rank, target.in_size)[::step], (target.out_size, rank)[::step], norms
        expected = [(*target.stack, *own) for own in sizes][: len(x.arrays)]
        if (shapes := [array.shape for array in x.arrays]) != expected:
            raise InvalidArgumentError(f"{path} has arrays of {shapes}, but needs {expected}")


def _check_rank(ranks: Mapping[str, int], max_rank: int | None) -> None:
    path = max(ranks, key=ranks.__getitem__)
    if max_rank is not None and ranks[path] > max_rank:
        hint = ", where those of gate and up may add up" * path.endswith(".gate_up_proj")
        raise InvalidArgumentError(
            f"it has rank {ranks[path]} at {path}{hint}, but max_lora_rank is {max_rank}"
        )


def _digest(matrices: Mapping[str, LowRank]) -> bytes:
    """To hash a device's arrays would take a program or a copy."""
    if not all(isinstance(array, np.ndarray) for x in matrices.values() for array in x.arrays):
        return os.urandom(32)
    digest = hashlib.sha256()
    for path, x in sorted(matrices.items()):
        layout = [(array.shape, array.dtype.name) for array in x.arrays]
        digest.update(repr((path, x.scale, layout)).encode())
        for array in x.arrays:
            digest.update(np.asarray(array).view(np.uint8).data)
    return digest.digest()
