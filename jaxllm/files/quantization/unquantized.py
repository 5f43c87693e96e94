"""The unquantized tensors that a quantized model takes in place of its codes and scales."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from flax import nnx

from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.quantized.formats import Format
from jaxllm.layers.quantized.rounding import rounded_fields
from jaxllm.layers.rearranged import Arrangement
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of

# Added to such a tensor's plain name, since FP8's codes are called `weight` too.
UNQUANTIZED = ".unquantized"


class Unquantized(NamedTuple):
    """A matrix, or a stack of experts, as the unquantized model has it."""

    shape: tuple[int, ...]
    format: Format
    names: tuple[str, ...]  # of the tensors that it becomes, in the order of `rounded_fields`
    arrangement: Arrangement | None = None  # takes a stack to `[expert, part, out, in]`


def unquantized_tensors(model: CausalLM) -> Iterator[tuple[str, Unquantized]]:
    """By plain name, with `UNQUANTIZED` at its end."""
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, Matrix) and (format_ := layer.format):
            prefix, shape = name_of(path), (layer.out_size, layer.in_size)
            names = tuple(f"{prefix}.{field.name}" for field in rounded_fields(format_))
            yield f"{prefix}.weight{UNQUANTIZED}", Unquantized(shape, format_, names)
        elif isinstance(layer, Experts) and layer.formats:
            yield from _of_experts(name_of(path), layer, Experts(layer.config, model.dtype))


def _of_experts(prefix: str, layer: Experts, plain: Experts) -> Iterator[tuple[str, Unquantized]]:
    for name, parts, *matrix in layer.projections():
        if not (format_ := dict(layer.formats).get(name)):
            continue
        fields, shape = rounded_fields(format_), getattr(plain, name).get_value().shape
        names = tuple(f"{prefix}.{field.name}" for field in fields)
        stack = Unquantized(shape, format_, names, plain.arrangements()[name])
        yield f"{prefix}.{name}{UNQUANTIZED}", stack
        if fields[0].stacking and fields[0].stacking.joined:  # no expert can be written alone
            continue
        single = replace(format_, fields=tuple(replace(x, stacking=None) for x in fields))
        suffixes = [field.name.removeprefix(f"{name}_") for field in fields]
        for module in (f"{prefix}.{n}.{part}" for n in range(shape[0]) for part in parts):
            names = tuple(f"{module}.{suffix}" for suffix in suffixes)
            yield f"{module}.weight{UNQUANTIZED}", Unquantized(tuple(matrix), single, names)
