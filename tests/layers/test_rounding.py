"""Quantizing one matrix, against the library that defines each format."""

from functools import partial

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllm.files.gguf.blocks import BLOCK_TYPES
from jaxllm.files.quantization.published import Builder
from jaxllm.files.quantization.scheme import read_scheme
from jaxllm.files.tensors import array_tensor
from jaxllm.layers.quantized.rounding import quantize, rounded_fields
from jaxllm.models.hf_config.config import HFConfig
from tests.support import quantizers as q
from tests.support.formats import AWQ, BLOCKS, GPTQ, NVFP4, OTHER_FORMATS, W4A16, compressed

SHAPE = 96, 160
MXFP4 = {"quant_method": "mxfp4"}
BY_LIBRARY = {
    "fp8-channels": compressed(q.compressed_fp8(strategy="channel")),
    "fp8-bfloat16-scales": compressed(q.compressed_fp8(torch.bfloat16, strategy="channel")),
    "fp8-groups": compressed(q.compressed_fp8(strategy="group", group_size=32)),
    "nvfp4": NVFP4,
    "w4a16": W4A16,
    **{name: case for name, case in OTHER_FORMATS.items() if "gptq" not in name},
    "modelopt-fp8": (q.modelopt_fp8, {"quant_algo": "FP8"}),
    "modelopt-nvfp4": (q.modelopt_nvfp4, {"quant_algo": "NVFP4"}),
}
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]


def awkward_matrix(dtype=torch.bfloat16):
    """In bfloat16, many values lie exactly between two codes."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SHAPE, generator=generator) * torch.logspace(-3, 0, SHAPE[0])[:, None]
    x[:40, :64], x[50] = 0, 0
    x[60], x[61], x[70, 3] = x[60].abs(), -x[61].abs(), 30
    return x.to(dtype).float()


def as_numpy(tensor):
    return tensor.flatten().view(torch.uint8).numpy().view(jnp.dtype(str(tensor.dtype)[6:]))


def format_of(config, found=None):
    [rule] = read_scheme(HFConfig({"quantization_config": config}), HFConfig({})).rules
    found = {name: array_tensor(name, x, "") for name, x in (found or {}).items()}
    return Builder(rule, SHAPE, found, False).build()


def gguf_format(name):
    return format_of({"quant_method": "gguf"}, {f"{name.lower()}_d": np.zeros(1)})


def quantized(format_, matrix):
    stored = jax.jit(partial(quantize, format_))(matrix.numpy())
    return {x.name: np.asarray(own) for x, own in zip(rounded_fields(format_), stored, strict=True)}


def dequantized(format_, matrix):
    def run(values):
        pairs = zip(rounded_fields(format_), quantize(format_, values), strict=True)
        by_role = {field.role: field.to_device(stored) for field, stored in pairs}
        return format_.assemble(by_role).dequantize(jnp.float32)

    return jax.jit(run)(matrix.numpy())


@pytest.mark.parametrize("name", BY_LIBRARY)
def test_codes_and_scales_are_those_of_the_library(name):
    library, config, *_ = BY_LIBRARY[name]
    theirs = {k: as_numpy(x).reshape(x.shape) for k, x in library(awkward_matrix())[0].items()}
    ours = quantized(format_of(config, theirs), awkward_matrix())
    assert len(ours) >= 2
    for suffix, values in ours.items():
        np.testing.assert_array_equal(values, theirs[suffix], suffix, strict=True)


def test_fp8_blocks_are_those_of_transformers():
    """It multiplies by a reciprocal, which moves ties, and gives an empty block the scale 1."""
    matrix = awkward_matrix(torch.float32)
    theirs, ours = q.fp8_blocks(matrix)[0], quantized(format_of(BLOCKS), matrix)
    np.testing.assert_array_equal(ours["weight"].ravel(), as_numpy(theirs["weight"]))
    scales = theirs["weight_scale_inv"].numpy()
    np.testing.assert_array_max_ulp(ours["weight_scale_inv"][scales != 1], scales[scales != 1], 2)


def test_mxfp4_is_that_of_modelopt_and_keeps_values_that_it_can_hold():
    """ModelOpt rounds ties towards zero, where the specification takes the even code."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    matrix, format_ = awkward_matrix(torch.float32), format_of(MXFP4)
    packed, scales = MXFP4QTensor.quantize(matrix, 32)
    exact = packed.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})
    np.testing.assert_array_equal(dequantized(format_, matrix), exact)
    np.testing.assert_array_equal(
        quantized(format_, matrix)["scales"].ravel(), scales.clamp(1)[:, 0]
    )
    published = q.mxfp4(matrix[None])[1][0]
    np.testing.assert_array_equal(dequantized(format_, published), published)


@pytest.mark.parametrize(
    ("config", "bits", "is_symmetric"),
    [
        (GPTQ, 4, True),
        (GPTQ | {"bits": 8}, 8, True),
        (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, 4, False),
        (AWQ, 4, False),
    ],
)
def test_gptq_and_awq_hold_the_values_that_compressed_tensors_would(config, bits, is_symmetric):
    weights = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": is_symmetric}
    _, exact = q.Compressed("pack-quantized", torch.float16, type="int", **weights)(
        awkward_matrix()
    )
    np.testing.assert_array_equal(dequantized(format_of(config), awkward_matrix()), exact)


def test_the_first_version_of_gptq_holds_a_group_without_negative_values():
    matrix = awkward_matrix()
    errors = np.abs(dequantized(format_of(GPTQ | {"sym": False}), matrix) - matrix.numpy())
    assert (errors.max(1) <= 1.01 * matrix.abs().amax(1).numpy() / 15).all()


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_blocks_are_those_of_ggml(name):
    """Without ties, which move where a compiler fuses the product with the sum after it."""
    matrix, kind = awkward_matrix(torch.float32), gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(matrix.numpy(), kind).view(BLOCK_TYPES[kind].dtype)
    for field, values in quantized(gguf_format(name), matrix).items():
        theirs = blocks[field.rpartition("_")[2]].reshape(values.shape)
        np.testing.assert_array_equal(values, theirs, field)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_format",
    [
        *(partial(format_of, x) for x in (BLOCKS, NVFP4[1], W4A16[1], AWQ, MXFP4)),
        *(partial(format_of, {"quant_algo": x}) for x in ("FP8", "NVFP4")),
        *(partial(gguf_format, x) for x in ("Q8_0", "Q4_0", "Q5_1")),
    ],
)
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(make_format):
    format_, matrix = make_format(), awkward_matrix()
    np.testing.assert_array_equal(dequantized(format_, matrix * 0), 0)
    assert np.abs(dequantized(format_, matrix * 1e-37)).max() < 1e-35
    for value in (np.nan, np.inf, -np.inf):
        matrix[80, 7] = value
        assert not np.isfinite(dequantized(format_, matrix)[80]).all()
