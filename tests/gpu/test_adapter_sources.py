"""A PEFT model on the GPU, whose tensors reach JAX through DLPack."""

import jax
import pytest
import torch

from jaxllm.files.adapters.reading import read_adapter
from tests.support.adapters import KINDS, assert_same_model, make_adapter, with_matrices
from tests.support.families import make_variant
from tests.support.folders import open_checkpoint
from tests.support.helpers import assert_nothing_compiles

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("variant", ["qwen3_moe", "llama4"])
def test_its_tensors_stay_on_the_gpu_and_compile_nothing(variant, tmp_path, caplog):
    reference = make_variant(variant)
    reference.save_pretrained(tmp_path)
    naming = open_checkpoint(tmp_path).naming
    expected, model = (make_adapter(reference, seed=seed, kinds=KINDS) for seed in (0, 1))
    state = {name: x.cuda() for name, x in expected.state_dict().items()}
    model.cuda()
    torch.cuda.synchronize()
    with assert_nothing_compiles(caplog), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # so that a read which did not wait would come too soon
        model.load_state_dict(state)
        adapter = read_adapter(model, naming)
    assert all(isinstance(y, jax.Array) for x in adapter.matrices.values() for y in x.arrays)
    assert_same_model(with_matrices(reference, adapter), expected)
