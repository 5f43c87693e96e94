"""What the engine needs to know about a model's layers, found without knowing its family."""

from collections.abc import Iterator

import jax
from flax import nnx

from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear, Matrix
from jaxllm.layers.packing import Format
from jaxllm.layers.state import SlotSpec
from jaxllm.models.decoder import CausalLM
from pallas_kernels.backend import Backend
from pallas_kernels.packed_matmul import MAX_KERNEL_TOKENS
from pallas_kernels.packed_matmul.twin import MAX_DEQUANTIZED

_SCAN_CHUNK = 64
_EXPERT_TILE = 128


def expert_layers(model: CausalLM) -> dict[str, Experts]:
    """By name."""
    modules = nnx.iter_modules(model)
    return {".".join(map(str, path)): m for path, m in modules if isinstance(m, Experts)}


def quantized_formats(model: CausalLM) -> Iterator[tuple[str, Format]]:
    """Each with the name of the layer that has its tensors."""
    for path, layer in nnx.iter_modules(model):
        name = ".".join(map(str, path))
        if isinstance(layer, Matrix) and layer.format:
            yield name, layer.format
        elif isinstance(layer, Experts):
            yield from ((name, format_) for _, format_ in layer.formats)


def kernel_obstacle(model: CausalLM) -> str | None:
    """Why some layer cannot run on its kernel, if one cannot."""
    layers = (m for _, m in nnx.iter_modules(model) if hasattr(m, "kernel_obstacle"))
    return next(filter(None, (layer.kernel_obstacle() for layer in layers)), None)


def activation_bytes(model: CausalLM, num_tokens: int, num_seqs: int, backend: Backend) -> int:
    """A generous estimate of the temporaries of a forward pass."""
    linears = (m for _, m in nnx.iter_modules(model.model) if isinstance(m, Linear))
    elements = num_tokens * (8 * max(m.out_size for m in linears) + 16 * model.hidden_size)
    for config in {layer.config for layer in expert_layers(model).values()}:
        rows = num_tokens * config.num_choices + config.num_experts * _EXPERT_TILE
        elements += rows * (3 * config.hidden_size + config.width)
    packed = (m for _, m in nnx.iter_modules(model) if isinstance(m, Matrix) and m.format)
    # Long prompts dequantize a matrix at a time, and three may be fused into one.
    if num_tokens > MAX_KERNEL_TOKENS or not backend.has_kernel("packed_matmul"):
        largest = max((m.out_size * m.in_size for m in packed), default=0)
        elements += min(MAX_DEQUANTIZED, 3 * largest)
    slots = [s.array(1) for s in jax.tree.leaves(model.state_specs()) if isinstance(s, SlotSpec)]
    # For each chunk, a scan keeps about half as many bytes as a layer has in a slot.
    chunk_bytes = max((slot.size * slot.dtype.itemsize for slot in slots), default=0)
    return elements * model.dtype.itemsize + chunk_bytes * (num_seqs + num_tokens // _SCAN_CHUNK)
