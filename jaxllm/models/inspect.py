"""What the engine needs to know about a model's layers, found without knowing its family."""

import re
from collections.abc import Iterable, Iterator

import jax
from flax import nnx

from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.layers.quantized.formats import Format
from jaxllm.models.decoder import CausalLM

_NUMBER = re.compile(r"\b\d+\b")  # the first in a name is that of its decoder layer


def expert_layers(model: CausalLM) -> dict[str, Experts]:
    """By name."""
    modules = nnx.iter_modules(model)
    return {name_of(path): m for path, m in modules if isinstance(m, Experts)}


def quantized_formats(model: CausalLM) -> Iterator[tuple[str, Format]]:
    """Each with the name of the layer that has its tensors."""
    for path, layer in nnx.iter_modules(model):
        name = name_of(path)
        if isinstance(layer, Matrix) and layer.format:
            yield name, layer.format
        elif isinstance(layer, Experts):
            yield from ((name, format_) for _, format_ in layer.formats)


def kernel_obstacles(model: CausalLM) -> dict[str, str]:
    """By name, why each layer that no kernel takes runs on its twin."""
    layers = ((path, m) for path, m in nnx.iter_modules(model) if hasattr(m, "kernel_obstacle"))
    return {name_of(path): why for path, layer in layers if (why := layer.kernel_obstacle())}


def describe_fallbacks(model: CausalLM, with_proposer: bool = True) -> str:
    """Such as "model.layers.{0-2,5}.self_attn (no kernel takes ...)". Empty if there are none."""
    alike: dict[str, list[int]] = {}
    for name, why in kernel_obstacles(model).items():
        if not with_proposer and name.startswith(f"{model.proposer_name}."):
            continue
        numbers = alike.setdefault(_NUMBER.sub("*", name, count=1) + f" ({why})", [])
        numbers += map(int, _NUMBER.findall(name)[:1])
    return "; ".join(text.replace("*", _ranges(numbers), 1) for text, numbers in alike.items())


def _ranges(numbers: list[int]) -> str:
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    text = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"{{{text}}}" if len(numbers) > 1 else text


def named_shapes(model: nnx.Module) -> dict[str, jax.ShapeDtypeStruct]:
    """An abstract model's parameters, in the order of its flattened state."""
    return {name_of(path): param.get_value() for path, param in nnx.to_flat_state(nnx.state(model))}


def name_of(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def tap_shape(model: CausalLM, name: str, num_tokens: int) -> jax.ShapeDtypeStruct | None:
    """`[layer, token, ...]`, over the layers that report it. None if none does."""
    layers = (m for _, m in nnx.iter_modules(model.model) if hasattr(m, "tap_specs"))
    specs = [spec for layer in layers if (spec := layer.tap_specs().get(name)) is not None]
    if not specs:
        return None
    return jax.ShapeDtypeStruct((len(specs), num_tokens, *specs[0].shape), specs[0].dtype)
