"""Each published layout of a quantized matrix: its tensors' names, shapes and meaning."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.files.gguf.blocks import BLOCK_TYPES
from jaxllm.files.quantization.codecs import Codes, Values
from jaxllm.files.quantization.gguf_types import GGUF_TYPES
from jaxllm.files.quantization.scheme import Rule
from jaxllm.files.tensors import ALL_ROWS, SCALE_TYPES, StoredTensor
from jaxllm.layers.quantized.formats import UNUSED_ROLE, Codec, Format, QuantTensor
from pallas_kernels.packed_matmul import Encoding

_FP8 = np.dtype(jnp.float8_e4m3fn)
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)


class Builder:
    """Describes one matrix. `found` has its tensors by suffix, and is empty for dummy weights.

    They settle only what a config leaves open: the dtype of a scale, and the shape of a scalar.
    """

    def __init__(
        self, rule: Rule, shape: tuple[int, int], found: Mapping[str, StoredTensor], flipped: bool
    ) -> None:
        """`flipped` says that a layout which is usually `[out, in]` is `[in, out]`."""
        self.rule, (self.rows, self.columns), self.found = rule, shape, found
        self.num_groups = -(-self.columns // (rule.group_size or self.columns))
        self.constants: dict[str, np.ndarray] = {}  # tensors that can hold only one value
        self._flipped, self._fields = flipped, list[QuantTensor]()
        self._encoding = Encoding("", 0)

    def build(self) -> Format:
        title = LAYOUTS[self.rule.layout](self)
        names = ("input_scale", "input_global_scale", "activation_scale")
        for name in self.found.keys() & names if self.found else [self.rule.input_scale_name]:
            if name and all(field.role != UNUSED_ROLE for field in self._fields):
                self.add_scalar(name, UNUSED_ROLE)
        return Format(title, tuple(self._fields), self.rule.has_fp8_inputs, not self.rule.has_zeros)

    def encode_as(self, kind: str, group_size: int, zero: int = 0) -> None:
        self._encoding = Encoding(kind, self.columns, group_size, zero)

    def add(self, name: str, role: str, shape: tuple[int, ...], dtype: Any, codec: Codec) -> None:
        if self._flipped and isinstance(codec, Codes | Values) and len(shape) == 2:
            shape, codec = shape[::-1], replace(codec, transposed=not codec.transposed)
        self._fields.append(
            QuantTensor(name, role, shape, np.dtype(dtype), codec, self._encoding, self.rows)
        )

    def add_scalar(self, name: str, role: str, usual_shape: tuple[int, ...] = ()) -> None:
        tensor = self.found.get(name)
        shape = tensor.shape if tensor and math.prod(tensor.shape) == 1 else usual_shape
        dtype, codec = self.float_type(name, np.float32), Values(1, self.rows)
        self._fields.append(QuantTensor(name, role, shape, dtype, codec, self._encoding, self.rows))

    def float_type(self, name: str, usual: Any) -> np.dtype:
        dtype = self.found[name].dtype if name in self.found else None
        return dtype if isinstance(dtype, np.dtype) and dtype in SCALE_TYPES else np.dtype(usual)

    def add_groups_of_columns(self, name: str) -> None:
        """GPTQ's `desc_act` scatters a group's columns, which are then gathered again."""
        in_order = np.arange(self.columns, dtype=np.int32) // (self.rule.group_size or self.columns)
        self.constants[name], tensor = in_order, self.found.get(name)
        if tensor and tensor.shape == in_order.shape and tensor.dtype in (np.int32, np.int64):
            groups = np.asarray(tensor.read(ALL_ROWS))
            if np.array_equal(np.sort(groups), in_order) and (groups != in_order).any():
                self.constants[name] = groups.astype(np.int32)
                self.add(name, "order", in_order.shape, np.int32, Values(self.columns))


def layout_of(found: Mapping[str, StoredTensor], method: str) -> str | None:
    """Tells the layout from a matrix's tensors. Only GPTQ and AWQ have the same names."""
    if "qweight" in found:
        return "awq" if method == "awq" else "gptq"
    if "weight_packed" in found:
        return "nvfp4" if found["weight_packed"].dtype == np.uint8 else "packed-int"
    if "blocks" in found:
        return "mxfp4"
    if _gguf_type(found):
        return "gguf"
    dtype = str(found["weight"].dtype) if "weight" in found else None
    return {_FP8.name: "fp8", "uint8": "modelopt-nvfp4"}.get(dtype or "")


def _fp8(matrix: Builder) -> str:
    rule, rows = matrix.rule, matrix.rows
    matrix.encode_as("e4m3", rule.group_size)
    matrix.add("weight", "words", (rows, matrix.columns), _FP8, Codes(8))
    names = (rule.scale_name, "weight_scale", "weight_scale_inv", "scale_inv")  # all multiply
    name = next((x for x in names if x in matrix.found), rule.scale_name)
    if not rule.block_rows:
        matrix.add_scalar(name, "row_scales")
        return "FP8"
    num_blocks, dtype = -(-rows // rule.block_rows), matrix.float_type(name, np.float32)
    is_vector = not rule.group_size and name in matrix.found and matrix.found[name].shape == (rows,)
    shape = (rows,) if is_vector else (num_blocks, matrix.num_groups)
    role = "scales" if rule.group_size else "row_scales"
    matrix.add(name, role, shape, dtype, Values(num_blocks, rule.block_rows))
    return "FP8"


def _nvfp4(matrix: Builder) -> str:
    is_modelopt, rows = matrix.rule.layout == "modelopt-nvfp4", matrix.rows
    matrix.encode_as("e2m1", 16)
    name = "weight" if is_modelopt else "weight_packed"
    matrix.add(name, "words", (rows, -(-matrix.columns // 2)), np.uint8, Codes(4))
    matrix.add("weight_scale", "scales", (rows, matrix.num_groups), _FP8, Values(rows))
    if is_modelopt:
        matrix.add_scalar("weight_scale_2", "row_scales")
    else:
        matrix.add_scalar("weight_global_scale", "row_divisors", (1,))
    return "NVFP4"


def _mxfp4(matrix: Builder) -> str:
    shape = matrix.rows, matrix.num_groups
    matrix.encode_as("e2m1", 32)
    _require_multiple("MXFP4", matrix.columns, 32)
    matrix.add("blocks", "words", (*shape, 16), np.uint8, Codes(4))
    matrix.add("scales", "scales", shape, np.uint8, Values(matrix.rows))
    return "MXFP4"


def _packed_int(matrix: Builder) -> str:
    bits, rows, groups = matrix.rule.bits, matrix.rows, matrix.num_groups
    matrix.encode_as(f"uint{bits}", matrix.rule.group_size, zero=2**bits // 2)
    shape = rows, _num_words(matrix.columns, bits)
    matrix.add("weight_packed", "words", shape, np.int32, Codes(bits))
    dtype = matrix.float_type("weight_scale", jnp.bfloat16)
    matrix.add("weight_scale", "scales", (rows, groups), dtype, Values(rows))
    if matrix.rule.has_zeros:
        shape, codec = (_num_words(rows, bits), groups), Codes(bits, along_rows=True)
        matrix.add("weight_zero_point", "zeros", shape, np.int32, codec)
    matrix.constants["weight_shape"] = np.array([rows, matrix.columns], np.int64)
    if "weight_g_idx" in matrix.found:
        matrix.add_groups_of_columns("weight_g_idx")
    return f"W{bits}A16"


def _gptq_or_awq(matrix: Builder) -> str:
    rule, rows, groups = matrix.rule, matrix.rows, matrix.num_groups
    is_awq, row_words = rule.layout == "awq", _num_words(rows, rule.bits)
    matrix.encode_as(f"uint{rule.bits}", rule.group_size)
    zeros = Codes(rule.bits, True, True, fields=_AWQ_FIELDS * is_awq, offset=rule.zero_offset)
    if is_awq:
        matrix.add("qweight", "words", (matrix.columns, row_words), np.int32, zeros)
    else:
        shape = _num_words(matrix.columns, rule.bits), rows
        matrix.add("qweight", "words", shape, np.int32, Codes(rule.bits, transposed=True))
        matrix.add_groups_of_columns("g_idx")
    dtype = matrix.float_type("scales", np.float16)
    matrix.add("scales", "scales", (groups, rows), dtype, Values(rows, transposed=True))
    matrix.add("qzeros", "zeros", (groups, row_words), np.int32, zeros)
    return rule.layout.upper()


def _gguf(matrix: Builder) -> str:
    name, rows, columns = _gguf_type(matrix.found) or "", matrix.rows, matrix.columns
    own = GGUF_TYPES[name]
    block = next(x for x in BLOCK_TYPES.values() if x.name == name.upper())
    _require_multiple(block.name, columns, block.num_values)
    matrix.encode_as(own.kind, own.group_size, own.zero)
    for suffix, field in own.fields.items():
        stored = block.dtype[suffix]
        shape = rows, columns // block.num_values * math.prod(stored.shape)
        matrix.add(f"{name}_{suffix}", field.role, shape, stored.base, field.codec or Values(rows))
    return block.name


LAYOUTS: dict[str, Callable[[Builder], str]] = {
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    "modelopt-nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "packed-int": _packed_int,
    "gptq": _gptq_or_awq,
    "awq": _gptq_or_awq,
    "gguf": _gguf,
}


def _gguf_type(found: Mapping[str, StoredTensor]) -> str | None:
    return next((name for name in GGUF_TYPES if f"{name}_d" in found), None)


def _num_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def _require_multiple(title: str, columns: int, multiple: int) -> None:
    if columns % multiple:
        raise CheckpointError(f"{title} needs rows that {multiple} divides, not of {columns}")
