"""Each of GGUF's quantized types in its form on the device, against the `gguf` package."""

from functools import partial

import gguf
import jax
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from jaxllm.files.gguf.blocks import BLOCK_TYPES
from jaxllm.files.opening import find_folder, stored_tensors
from jaxllm.files.tensors import ALL_ROWS
from pallas_kernels.backend import Backend
from tests.kernels.common import assert_rows_close
from tests.kernels.gguf_cases import split_blocks
from tests.support.families import make_reference
from tests.support.gguf_files import write_gguf
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)

# As docs/gguf.md gives them.
DEVICE_BITS = {
    **{"Q2_K": 5.2, "Q3_K": 4.6, "Q4_K": 4.6, "Q5_K": 6.6, "Q6_K": 6.6, "Q8_0": 8.5},
    **{"Q4_0": 4.5, "Q4_1": 5.0, "Q5_0": 6.5, "Q5_1": 7.0, "IQ4_NL": 8.5, "IQ4_XS": 8.3},
}
SHAPE = 64, 512


@pytest.mark.parametrize("name", DEVICE_BITS)
def test_any_bytes_give_ggufs_values_and_come_back(name):
    """Scales too: negative and subnormal ones, and all but those that are not finite."""
    shape = gguf.quant_shape_to_byte_shape(SHAPE, Type[name])
    data = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    blocks = data.view(BLOCK_TYPES[Type[name]].dtype)
    for field in {"d", "m", "dmin"}.intersection(blocks.dtype.names):
        blocks[field][~np.isfinite(blocks[field])] = 0
    format_, stored = split_blocks(data, name)

    @jax.jit
    def there_and_back(stored):
        packed = format_.pack(stored)
        back = {x.name: x.from_device(getattr(packed, x.role)) for x in format_.fields}
        return packed, packed.dequantize("float32"), back

    packed, values, back = there_and_back(stored)
    np.testing.assert_array_equal(values, gguf.dequantize(data, Type[name]))
    for key, original in stored.items():
        assert np.asarray(back[key]).tobytes() == original.tobytes()
    num_bits = 8 * sum(array.nbytes for array in jax.tree.leaves(packed))
    assert round(num_bits / values.size, 1) == DEVICE_BITS[name]


@pytest.mark.parametrize("name", ["Q4_1", "Q5_1"])
def test_offsets_are_added_beside_the_kernel(name):
    data = gguf.quantize(np.random.default_rng(0).normal(size=(64, 96)).astype("f4"), Type[name])
    format_, stored = split_blocks(data, name)
    x = np.random.default_rng(1).normal(1, size=(3, 96)).astype("f4")
    y = jax.jit(lambda stored: format_.pack(stored).multiply_apart(x, Backend()))(stored)
    assert_rows_close(y, x @ gguf.dequantize(data, Type[name]).T, "float32")


@pytest.mark.slow
def test_widened_types_through_sleep_an_update_and_a_save_on_two_devices(tmp_path):
    types = {"embd": "Q4_1", "attn_q": "IQ4_NL", "attn_k": "Q8_0", "attn_output": "Q5_1"}
    types |= {"attn_v": "Q4_1", "gate": "Q2_K", "up": "Q2_K", "down": "Q3_K", "": "IQ4_XS"}
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    oracles = []
    for seed in range(2):
        reference = make_reference("llama", seed=seed, num_attention_heads=4, **sizes)
        reference.save_pretrained(tmp_path)
        exact = write_gguf(
            tmp_path,
            tmp_path / f"{seed}.gguf",
            lambda name: Type[next(kind for part, kind in types.items() if part in name)],
        )
        reference.load_state_dict({name: torch.tensor(x) for name, x in exact.items()})
        oracles.append(partial(reference_logprobs, reference))
    prompts = random_prompts(9)
    with small_engine(tmp_path / "0.gguf", tensor_parallel_size=2) as llm:
        llm.sleep(2)
        llm.wake_up()
        assert_matches(generate(llm, prompts, greedy(2)), oracles[0])
        llm.update_weights(tmp_path / "1.gguf")
        llm.sleep(1)
        llm.wake_up()
        assert_matches(generate(llm, prompts, greedy(2)), oracles[1])
        llm.save_checkpoint(tmp_path / "saved")
    saved, given = (
        {x.name: x.read(ALL_ROWS) for x in stored_tensors(find_folder(tmp_path / name))[0]}
        for name in ("saved", "1.gguf")
    )
    np.testing.assert_equal(saved, given)
    with small_engine(tmp_path / "0.gguf", load_format="dummy", tensor_parallel_size=2) as llm:
        [output] = generate(llm, prompts, greedy(2))
    assert output.outputs[0].finish_reason == "length"
