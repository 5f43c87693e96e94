"""GGUF's blocks as the tensors of one matrix."""

from jaxllm.files.gguf.blocks import BLOCK_TYPES
from jaxllm.files.quantization.published import Builder
from jaxllm.files.quantization.scheme import Rule
from jaxllm.files.tensors import array_tensor

BY_NAME = {kind.name: kind for kind in BLOCK_TYPES.values()}


def split_blocks(data, name):
    """`data` is bytes, `[row, byte]`. Gives the matrix's format, and its tensors."""
    blocks = data.view(BY_NAME[name].dtype)
    stored = {f"{name.lower()}_{x}": blocks[x].reshape(len(data), -1) for x in blocks.dtype.names}
    found = {key: array_tensor(key, values, "test") for key, values in stored.items()}
    shape = len(blocks), blocks.shape[1] * BY_NAME[name].num_values
    return Builder(Rule("gguf"), shape, found, False).build(), stored
