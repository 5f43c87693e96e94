"""Gradients at real sizes, compiled for the CPU and lowered for CUDA, but not run."""

import jax
import pytest
from flax import nnx
from jax import P
from jax.sharding import NamedSharding

from jaxllm.layers.training import hand_to_trainer
from tests.kernels.common import abstract_model
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.pretend_cudnn import pretend_cudnn
from tests.support.real_widths import CUT_DOWN, cut_down_config, full_config

pytestmark = pytest.mark.slow


def traced_gradient(config, folder, length, is_packed=False, mesh=None):
    def total(model, tokens):
        return model.token_logprobs(tokens, segment_ids=tokens if is_packed else None).sum()

    def placed(x):
        spec = P("fsdp") if x.ndim > 1 and x.shape[0] % 2 == 0 else P()
        return x.update(sharding=NamedSharding(mesh, spec)) if mesh else x

    hand_to_trainer(model := abstract_model(config, folder), None)
    tokens = jax.ShapeDtypeStruct((2 if mesh else 1, length), "int32")
    jax.clear_caches()  # a trace has chosen for or against cuDNN
    return jax.jit(nnx.grad(total)).trace(*jax.tree.map(placed, (model, tokens)))


def temporaries_gib(*arguments):
    """By default, JAX 0.10 recomputes all checkpoints early on a CPU, to keep its cores busy."""
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    compiled = traced_gradient(*arguments).lower(lowering_platforms=("cpu",)).compile(options)
    return compiled.memory_analysis().temp_size_in_bytes / 2**30


def test_two_layers_of_qwen3_8b_fit_in_12_gib(tmp_path):
    config = full_config("qwen3-8b") | {"num_hidden_layers": 2}
    assert temporaries_gib(config, tmp_path, 8192) < 12


@pytest.mark.parametrize("family", CUT_DOWN if IS_EXHAUSTIVE else ["qwen3_5_moe"])
def test_memory_is_linear_in_length(family, tmp_path):
    short, long = (
        temporaries_gib(cut_down_config(family), tmp_path, x, True) for x in (8192, 32_768)
    )
    assert long < 4.2 * short


@pytest.mark.parametrize(("is_packed", "num_devices"), [(False, 1), (True, 2)])
def test_a_gradient_lowers_to_cudnn(is_packed, num_devices, tmp_path):
    mesh = jax.make_mesh((2,), ("fsdp",), devices=jax.devices("cpu")) if num_devices > 1 else None
    with pretend_cudnn():
        traced = traced_gradient(cut_down_config("qwen3_5_moe"), tmp_path, 8192, is_packed, mesh)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    assert text.count("__cudnn$fmhaSoftmaxBackward") == (3 if is_packed else 1)  # one a bucket
    assert "CustomSPMDPartitioning" not in text  # it would refuse most shardings


def test_a_bare_call_has_a_forward_mode_derivative_on_a_gpu(tmp_path):
    def slope(model, tokens):
        return jax.jvp(lambda model: model(tokens), (model,), (model,))[1]

    hand_to_trainer(model := abstract_model(cut_down_config("qwen3"), tmp_path), None)
    with pretend_cudnn():
        traced = jax.jit(slope).trace(model, jax.ShapeDtypeStruct((1, 256), "int32"))
        assert "cudnn" not in traced.lower(lowering_platforms=("cuda",)).as_text()
