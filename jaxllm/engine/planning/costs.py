"""What a model's steps cost in time and memory, which sizes the chunks and the cache."""

import math

import jax
from flax import nnx

from jaxllm.layers.attention import Attention
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear, Matrix
from jaxllm.layers.state import SlotSpec
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from pallas_kernels.backend import Backend
from pallas_kernels.grouped_matmul import kernel_obstacle
from pallas_kernels.packed_matmul import MAX_KERNEL_TOKENS
from pallas_kernels.packed_matmul.twin import MAX_DEQUANTIZED

_ATTENTION_SPEED = 0.6  # of a matmul's, for the same arithmetic
_SCAN_CHUNK = 64
_EXPERT_TILE = 128


def pairs_per_token(model: CausalLM) -> float:
    """The context at which a token's global attention takes as long as its matmuls."""
    configs = (x.config for _, x in nnx.iter_modules(model.model) if isinstance(x, Attention))
    per_pair = sum(2 * x.num_heads * x.head_dim for x in configs if not x.window)
    return _ATTENTION_SPEED * weights_per_token(model) / per_pair if per_pair else math.inf


def weights_per_token(model: CausalLM) -> float:
    """How many weights the model's layers multiply one token by."""
    linears = (x for _, x in nnx.iter_modules(model.model) if isinstance(x, Linear))
    weights: float = sum(x.in_size * x.out_size for x in linears)
    for experts in expert_layers(model).values():
        own = experts.config
        num_used = own.num_choices * own.num_experts / experts.whole.num_experts
        weights += num_used * (2 + own.gated) * own.hidden_size * own.width
    return weights


def activation_bytes(model: CausalLM, num_tokens: int, num_seqs: int, backend: Backend) -> int:
    """A generous estimate of the temporaries of a forward pass."""
    modules = dict(nnx.iter_modules(model))  # once, since a large model's walk is slow
    linears = (m for path, m in modules.items() if isinstance(m, Linear) and path[0] == "model")
    experts = [m for m in modules.values() if isinstance(m, Experts)]
    elements = num_tokens * (8 * max(m.out_size for m in linears) + 16 * model.hidden_size)
    for config in {layer.config for layer in experts}:
        rows = num_tokens * config.num_choices + config.num_experts * _EXPERT_TILE
        elements += rows * (3 * config.hidden_size + config.width)
    # The experts' twin copies or dequantizes one expert's matrices at a time.
    on_twin = (x.config for x in experts if x.kernel_obstacle())
    elements += max((3 * config.hidden_size * config.width for config in on_twin), default=0)
    packed = (m for m in modules.values() if isinstance(m, Matrix) and m.format)
    # Long prompts dequantize a matrix at a time, and three may be fused into one.
    if num_tokens > MAX_KERNEL_TOKENS or not backend.has_kernel("packed_matmul"):
        largest = max((m.out_size * m.in_size for m in packed), default=0)
        elements += min(MAX_DEQUANTIZED, 3 * largest)
    slots = [s.array(1) for s in jax.tree.leaves(model.state_specs()) if isinstance(s, SlotSpec)]
    # For each chunk, a scan keeps about half as many bytes as a layer has in a slot.
    chunk_bytes = max((slot.size * slot.dtype.itemsize for slot in slots), default=0)
    return elements * model.dtype.itemsize + chunk_bytes * (num_seqs + num_tokens // _SCAN_CHUNK)


def adapter_bytes(model: CausalLM, adapters: AdapterLayout, num_tokens: int) -> int:
    """What adapters add to a forward pass's temporaries, and to write one into its slot."""
    experts, elements = expert_layers(model), 0
    for (_, sites), (a, b, _) in zip(adapters.groups, adapters.shapes, strict=True):
        (num_experts, num_parts, num_ranks, in_size), out_size = a.shape[1:], b.shape[2]
        rows, gathered = num_tokens, 0
        if layer := experts.get(sites[0].layer_name):
            rows = num_tokens * layer.config.num_choices + num_experts * _EXPERT_TILE
            if kernel_obstacle(num_ranks, in_size) or kernel_obstacle(num_ranks, out_size):
                gathered = (num_experts + rows // _EXPERT_TILE) * num_ranks * (in_size + out_size)
        elif sites[0].targets == ("lm_head",):  # it has few rows, and logits have their own room
            continue
        elements = max(elements, 2 * rows * (num_parts * num_ranks + out_size) + gathered)
    return elements * model.dtype.itemsize + adapters.working_bytes
