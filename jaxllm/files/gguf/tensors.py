"""A GGUF file's tensors, under Hugging Face's names and with rows in its order."""

import math
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.files.gguf.blocks import BLOCK_TYPES, OTHER_TYPE_NAMES
from jaxllm.files.gguf.header import Header, TensorEntry
from jaxllm.files.storage.local_files import read_into
from jaxllm.files.tensors import StoredTensor

ROPE_DIVISORS = "rope_freqs.weight"  # belongs to the config

_OUTER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_CHUNK_BYTES = 2**22


def check_tensors(header: Header) -> None:
    """Checks that each tensor has a type that we can read, and is all there."""
    entries = header.tensors.values()
    if unknown := {entry.type_id for entry in entries} - BLOCK_TYPES.keys():
        names = sorted(OTHER_TYPE_NAMES.get(type_id, f"number {type_id}") for type_id in unknown)
        raise header.error(
            f"has tensors of type {', '.join(names)}. The supported types are "
            f"{', '.join(kind.name for kind in BLOCK_TYPES.values())}"
        )
    for entry in entries:
        kind = BLOCK_TYPES[entry.type_id]
        is_matrix = len(entry.shape) == 2 and entry.name.endswith(".weight")
        fits_blocks = is_matrix and not entry.shape[1] % kind.num_values
        if not all(entry.shape) or (kind.dtype.names and not fits_blocks):
            raise header.error(f"has a {kind.name} tensor {entry.name!r} of shape {entry.shape}")
        if math.prod(_shape_in_blocks(entry)) * kind.dtype.itemsize > entry.bytes_to_end:
            raise CheckpointError(
                f"{entry.path} is incomplete: it ends before tensor {entry.name!r} does"
            )


def list_tensors(header: Header, paired_head_dim: int | None) -> Iterator[StoredTensor]:
    """A quantized matrix comes as one tensor for each field of its blocks, such as `q4_k_qs`.

    `paired_head_dim` is the size of a head, if the file's queries and keys are reordered so that
    rope's pairs are neighbours.
    """
    for entry in header.tensors.values():
        if entry.name == ROPE_DIVISORS:
            continue
        kind, (module, parameter) = BLOCK_TYPES[entry.type_id], _rename(header, entry.name)
        head_dim = paired_head_dim if module.endswith(("q_proj", "k_proj")) else None
        if head_dim and entry.shape[0] % head_dim:
            raise header.error(f"has a tensor {entry.name!r} that is not in heads of {head_dim}")
        for field in kind.dtype.names or [None]:
            name = f"{kind.name.lower()}_{field}" if field else parameter
            read = partial(_read_rows, entry, field, head_dim)
            yield StoredTensor(f"{module}.{name}", *_spec(entry, field), read, entry.path.name)


def _read_rows(
    entry: TensorEntry, field: str | None, paired_head_dim: int | None, rows: slice
) -> np.ndarray:
    """Reads in chunks, since a small field is spread over the whole of a large tensor."""
    (shape, dtype), block = _spec(entry, field), BLOCK_TYPES[entry.type_id].dtype
    start, stop, _ = rows.indices(shape[0])
    if not field and not paired_head_dim:
        return _read_blocks(entry, start, stop)
    values = np.empty((stop - start, *shape[1:]), dtype)
    step = max(1, _CHUNK_BYTES // (math.prod(_shape_in_blocks(entry)[1:]) * block.itemsize))
    for first in range(0, len(values), step):
        chunk = values[first : first + step]
        stored = start + first + np.arange(len(chunk))
        if paired_head_dim:
            channel = stored % paired_head_dim
            half, pair = np.divmod(channel, paired_head_dim // 2)
            stored += 2 * pair + half - channel
        blocks = _read_blocks(entry, int(stored.min()), int(stored.max()) + 1)
        wanted = blocks[field] if field else blocks
        wanted = wanted[stored - stored.min()] if paired_head_dim else wanted
        chunk.reshape(wanted.shape)[:] = wanted
    return values


def read_vector(header: Header, name: str) -> np.ndarray:
    """Reads from wherever the header came from, which may be the hub."""
    entry = header.tensors[name]
    values = np.empty(*_spec(entry, None))
    read_into(values, entry.path, entry.offset, header.open_file)
    return values


def _rename(header: Header, name: str) -> tuple[str, str]:
    if match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, module, parameter = match.groups()
        if layer is None and module in _OUTER_MODULES:
            return _OUTER_MODULES[module], parameter
        if layer is not None and module in _LAYER_MODULES:
            return f"model.layers.{layer}.{_LAYER_MODULES[module]}", parameter
    raise header.error(f"has a tensor {name!r}, which is not supported")


def _shape_in_blocks(entry: TensorEntry) -> tuple[int, ...]:
    return *entry.shape[:-1], entry.shape[-1] // BLOCK_TYPES[entry.type_id].num_values


def _spec(entry: TensorEntry, field: str | None) -> tuple[tuple[int, ...], np.dtype]:
    block = BLOCK_TYPES[entry.type_id].dtype
    if not field:
        return entry.shape, block
    num_rows, num_blocks = _shape_in_blocks(entry)
    return (num_rows, num_blocks * math.prod(block[field].shape)), block[field].base


def _read_blocks(entry: TensorEntry, start: int, stop: int) -> np.ndarray:
    shape = (stop - start, *_shape_in_blocks(entry)[1:])
    blocks = np.empty(shape, BLOCK_TYPES[entry.type_id].dtype)
    read_into(blocks, entry.path, entry.offset + start * blocks.strides[0])
    return blocks
