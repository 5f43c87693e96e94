"""Memory plans for real models' shapes, on a pretend GPU."""

from functools import cache
from types import SimpleNamespace

from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.cache import abstract_state
from jaxllm.engine.planning.memory import Planner, usable_bytes
from jaxllm.models import build_model
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.layout import WeightLayout
from tests.kernels.common import HOPPER
from tests.support.real_widths import full_config

GIB = 2**30


@cache
def model_of(shape):
    return build_model(HFConfig(full_config(shape)), "bfloat16")


def planner_for(model, options):
    return Planner(model, options, HOPPER, is_gpu=True, layout=_layout_of(model))


@cache
def _layout_of(model):
    return WeightLayout(model, HOPPER)


def plan(shape, gpu_gib=79, **options):
    size, model = int(gpu_gib * GIB), model_of(shape)
    gpu = SimpleNamespace(allocatable_bytes=lambda: size, free_and_total_bytes=lambda: (size, size))
    settings = EngineOptions(**options)
    memory = planner_for(model, settings).plan(usable_bytes(settings, gpu, 1))
    memory.log_notices()
    capacity = memory.capacity
    cache_bytes = total_bytes(abstract_state(model.state_specs(), capacity, HOPPER))
    assert cache_bytes == memory.cache_bytes
    assert cache_bytes <= options.get("kv_cache_memory_bytes", size)
    assert cache_bytes + total_bytes(_layout_of(model).shapes) < 0.9 * size
    return capacity
