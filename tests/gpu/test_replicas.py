"""Two replicas that share the one GPU pass the checks that replicas pass on a CPU."""

import jax
import pytest

from jaxllm.runtime.memory.device_memory import GpuMemory
from tests.support.engine import handle_of
from tests.support.helpers import small_engine
from tests.support.replicas import CHECKED_PAIR, RestartChecks, assert_each_has

pytestmark = pytest.mark.gpu

CACHE_BYTES = 2**31


@pytest.fixture(scope="module")
def pair(tiny_folder):
    shares = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": CACHE_BYTES}
    with small_engine(tiny_folder, **CHECKED_PAIR, **shares) as llm:
        yield llm


class TestChecks(RestartChecks):
    def test_both_are_on_the_gpu_and_give_its_memory_back(self, llm):
        assert handle_of(llm).info.devices == jax.devices()[0].device_kind
        gpu, cache_bytes = GpuMemory(jax.devices()[0]), handle_of(llm).info.cache_bytes
        assert cache_bytes > 2**20
        for level in (1, 2):
            free_awake, _ = gpu.free_and_total_bytes()
            llm.sleep(level)
            assert gpu.free_and_total_bytes()[0] - free_awake > 1.5 * cache_bytes
            llm.wake_up()
        assert_each_has(llm, 0)
