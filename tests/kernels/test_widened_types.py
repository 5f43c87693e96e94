"""The kernels take the forms into which GGUF's other types are widened."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxllm.layers.quantized.offsets import multiply_packed
from pallas_kernels.packed_matmul import PackedInputs
from tests.kernels.common import HOPPER, assert_lowers, needs_mosaic
from tests.kernels.gguf_cases import BY_NAME, split_blocks


@needs_mosaic
@pytest.mark.parametrize("num_tokens", [1, 100])
@pytest.mark.parametrize("name", ["Q5_1", "Q2_K", "Q3_K", "IQ4_XS"])
def test_kernel_lowers_for_cuda(name, num_tokens):
    kind = BY_NAME[name]
    data = np.zeros((64, 512 // kind.num_values * kind.dtype.itemsize), np.uint8)
    format_, stored = split_blocks(data, name)
    x, packed = np.zeros((num_tokens, 512), "bfloat16"), jax.eval_shape(format_.pack, stored)
    assert_lowers(partial(multiply_packed, backend=HOPPER), PackedInputs(x, packed))
