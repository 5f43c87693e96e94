"""Turns each module's tensors into a `LowRank`, in whichever layout its trainer keeps them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Array, LowRank
from jaxllm.files.adapters.config import BY_EXPERT, AdapterConfig
from jaxllm.files.adapters.names import WRAPPED, Module
from jaxllm.files.adapters.targets import Target
from jaxllm.files.adapters.values import floats

_MAGNITUDE = "magnitude_vector"

Scaling = Callable[[str, int], float]  # takes a module's name and its rank


class _ExpertTensors(NamedTuple):
    """Of one matrix of one expert."""

    module_name: str
    a: Any
    b: Any
    magnitude: Any
    scale: float


class Factors:
    """Every shape is checked at once. No value is read before `read`."""

    def __init__(
        self,
        modules: list[Module],
        targets: Mapping[str, Target],
        config: AdapterConfig,
        scaling: Scaling,
    ) -> None:
        self._targets, self._config, self._scaling = targets, config, scaling
        self._names = {module.name for module in modules}
        self.ranks: dict[str, int] = {}
        self._readers: dict[str, Callable[[], LowRank]] = {}
        by_expert: dict[str, list[Module]] = {}
        for module in modules:
            if module.expert:
                by_expert.setdefault(module.path, []).append(module)
            elif module.path in targets and not targets[module.path].num_experts:
                self._add_matrix(module)
            else:
                self._add_stack(module)
        for path, own in by_expert.items():
            self._add_experts(path, own)

    def read(self) -> dict[str, LowRank]:
        return {path: read() for path, read in self._readers.items()}

    def _add(self, path: str, rank: int, read: Callable[[], LowRank]) -> None:
        if path in self.ranks:
            raise InvalidArgumentError(f"{path} is adapted twice, under different names")
        self.ranks[path], self._readers[path] = rank, read

    def _add_matrix(self, module: Module) -> None:
        target = self._targets[module.path]
        if target.is_embedding:  # PEFT's factors are those of the table's transpose
            b, a, magnitude = self._take(module, "embedding_A", "embedding_B")
        else:
            a, b, magnitude = self._take(module, *("ab" if "a" in module.tensors else "AB"))
        is_transposed = target.is_embedding or "a" in module.tensors
        rank = _rank_of(module, a, b, target.out_size, target.in_size, is_transposed)
        _check_magnitude(module, target.in_size if target.is_embedding else target.out_size)
        scale = self._scaling(module.name, rank)

        def read() -> LowRank:
            stays_transposed = (
                is_transposed and isinstance(a, jax.Array) and isinstance(b, jax.Array)
            )
            turn = _turned if is_transposed and not stays_transposed else None
            pair = floats(module.name, a, turn), floats(module.name, b, turn)
            norms = None if magnitude is None else floats(module.name, magnitude)
            return LowRank(*pair, scale, norms, stays_transposed)

        self._add(module.path, rank, read)

    def _add_stack(self, module: Module) -> None:
        """PEFT's `target_parameters`: A is `[expert * rank, in]`, and B `[out, rank * expert]`."""
        config, (a, b, magnitude) = self._config, self._take(module, "A", "B")
        path = self._stack_of(module)
        target, count = self._targets[path], self._targets[path].num_experts
        if magnitude is not None:
            raise InvalidArgumentError("use_dora does not work with target_parameters, as in PEFT")
        if config.b_layout is None:
            raise InvalidArgumentError(
                "Unsloth has packed experts' matrices in two ways, and this adapter does not say "
                'which it has. Set lora_B_layout to "grouped_by_expert" if it was trained with '
                'unsloth_zoo before 2026.9.6, and otherwise to "rank_major"'
            )
        sizes = target.out_size, target.in_size
        # PEFT may have taken the inputs for the outputs. Only a square matrix does not show it.
        is_swapped = tuple(a.shape[1:]) == sizes[:1]
        if target.out_size == target.in_size:  # transformers tells PEFT the order of gpt-oss's
            is_swapped = not target.interleaved and config.knows_stacks == target.input_first
        num_rows, num_columns = sizes[::-1] if is_swapped else sizes
        rank, rest = divmod(_rank_of(module, a, b, num_rows, num_columns), count)
        if rest:
            _refuse_shapes(module, f"{count} experts")
        parameter = f"{module.name.removesuffix(WRAPPED)}.{path.rpartition('.')[2]}"
        scale = self._scaling(parameter, rank)

        def from_a(x: Any) -> Any:
            x = x.reshape(count, rank, -1)
            return x.mT if is_swapped else x

        def from_b(x: Any) -> Any:
            by_expert = config.b_layout == BY_EXPERT
            x = x.reshape(-1, count, rank) if by_expert else x.reshape(-1, rank, count).mT
            return x.swapaxes(0, 1).mT if is_swapped else x.swapaxes(0, 1)

        def read() -> LowRank:
            first, second = floats(module.name, a, from_a), floats(module.name, b, from_b)
            return LowRank(second, first, scale) if is_swapped else LowRank(first, second, scale)

        self._add(path, rank, read)

    def _stack_of(self, module: Module) -> str:
        """The second stack's wrapper holds the first's. One alone is named only by the config."""
        if module.path in self._targets:
            return module.path
        first = "gate_up_proj" if f"{module.path}.gate_up_proj" in self._targets else "up_proj"
        names = [
            x for x in (first, "down_proj") if self._config.targets_parameter(f"{module.name}.{x}")
        ]
        if module.name.endswith(WRAPPED):
            names = [first] if module.name.removesuffix(WRAPPED) in self._names else []
        elif module.name + WRAPPED in self._names:
            names = ["down_proj"]
        if len(names) != 1:
            raise InvalidArgumentError(
                f"the tensors of {module.name} do not match target_parameters, which must name "
                f"the adapted ones of {first} and down_proj"
            )
        return f"{module.path}.{names[0]}"

    def _add_experts(self, path: str, modules: list[Module]) -> None:
        """Each expert has modules of its own. Gate and up lie side by side, so their ranks add."""
        target, pieces = self._targets[path], {}
        out_size, ranks = target.out_size // len(target.parts), dict.fromkeys(target.parts, 0)
        for module in modules:
            assert module.expert
            a, b, magnitude = self._take(module, "A", "B")
            rank, part = _rank_of(module, a, b, out_size, target.in_size), module.expert[1]
            _check_magnitude(module, out_size)
            scale = self._scaling(module.name, rank)
            pieces[module.expert] = _ExpertTensors(module.name, a, b, magnitude, scale)
            ranks[part] = max(ranks[part], rank)
        if len(pieces) < len(modules):
            raise InvalidArgumentError(f"{path} is adapted twice, under different names")
        if self._config.use_dora and len(pieces) < target.num_experts * len(target.parts):
            raise InvalidArgumentError(f"use_dora must adapt all of {path}, or none of it")
        self._add(path, sum(ranks.values()), lambda: _stacked(target, pieces, ranks))

    def _take(self, module: Module, first: str, second: str) -> tuple[Any, Any, Any]:
        tensors = module.tensors
        wanted = (first, second, _MAGNITUDE) if self._config.use_dora else (first, second)
        if tensors.keys() != set(wanted):
            held, needed = (", ".join(f"lora_{x}" for x in roles) for roles in (tensors, wanted))
            cause = f"with use_dora={self._config.use_dora} it must have {needed}"
            raise InvalidArgumentError(f"{module.name} has {held}, but {cause}")
        return tensors[first], tensors[second], tensors.get(_MAGNITUDE)


def _stacked(
    target: Target, pieces: Mapping[tuple[int, str], _ExpertTensors], ranks: Mapping[str, int]
) -> LowRank:
    """On the host. Experts without an adapter get zeros."""
    count, total = target.num_experts, sum(ranks.values())
    values = {key: _read_expert(own) for key, own in pieces.items()}
    scales = {own.scale for own in values.values()}
    dtypes = {x.dtype for own in values.values() for x in (own.a, own.b)}
    is_uniform = len(scales) == len(dtypes) == 1
    dtype, scale = (dtypes.pop(), scales.pop()) if is_uniform else (np.dtype(np.float32), 1.0)
    a = np.zeros((count, total, target.in_size), dtype)
    b = np.zeros((count, target.out_size, total), dtype)
    norms: Array | None = None
    for (expert, part), own in values.items():
        start = 0 if part == target.parts[0] else ranks[target.parts[0]]
        span, rows = slice(start, start + len(own.a)), target.rows_of(part)
        a[expert, span] = own.a
        b[expert, rows, span] = own.b if is_uniform else own.b.astype(dtype) * own.scale
        if own.magnitude is not None:
            norms = np.empty((count, target.out_size), np.float32) if norms is None else norms
            norms[expert, rows] = own.magnitude
    return LowRank(a, b, scale, norms)


def _read_expert(own: _ExpertTensors) -> LowRank:
    def read(tensor: Any) -> np.ndarray:
        return np.asarray(floats(own.module_name, tensor))

    magnitude = None if own.magnitude is None else read(own.magnitude)
    return LowRank(read(own.a), read(own.b), own.scale, magnitude)


def _turned(x: Any) -> Any:
    return x.mT


def _rank_of(
    module: Module, a: Any, b: Any, out_size: int, in_size: int, is_transposed: bool = False
) -> int:
    step = -1 if is_transposed else 1
    a_shape, b_shape = tuple(a.shape)[::step], tuple(b.shape)[::step]
    rank = a_shape[0] if a_shape else 0
    if not rank or a_shape != (rank, in_size) or b_shape != (out_size, rank):
        _refuse_shapes(module, f"a matrix of {out_size} by {in_size}")
    return rank


def _check_magnitude(module: Module, size: int) -> None:
    if _MAGNITUDE in module.tensors and tuple(module.tensors[_MAGNITUDE].shape) != (size,):
        _refuse_shapes(module, f"{size} magnitudes")


def _refuse_shapes(module: Module, expected: str) -> NoReturn:
    shapes = " and ".join(f"lora_{role} {tuple(x.shape)}" for role, x in module.tensors.items())
    raise InvalidArgumentError(
        f"{module.name} has {shapes}, but the model has {expected} there. Was the adapter made "
        "for another model?"
    )
