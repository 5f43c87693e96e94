"""Adapters beside the engine's other features, against PEFT."""

import jax
import pytest

from jaxllm import LoRARequest
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.memory import Usable
from tests.support.adapted import FIELDS, Adapted, run
from tests.support.drafts import HEADS, make_head
from tests.support.engine import program_digests, use_one_bucket_in_ci
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_variant
from tests.support.helpers import greedy, random_prompts
from tests.support.memory_plans import GIB, model_of, planner_for
from tests.support.proposers import ALWAYS, counted_drafts, proposing
from tests.support.trainers import assert_routes_match

pytestmark = pytest.mark.slow

FEW_BUCKETS = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
PROMPTS = random_prompts(5, 37, 20, 3)


@pytest.fixture(scope="module", params=[1, 2] if IS_EXHAUSTIVE else [2])
def llm(adapted, request):
    keywords = {"speculative_config": ALWAYS, "tensor_parallel_size": request.param}
    with adapted.engine(**keywords, **FEW_BUCKETS) as llm:
        use_one_bucket_in_ci(llm)
        yield llm


def test_drafts_are_checked_with_each_sequences_adapter(llm, adapted):
    outputs = run(llm, PROMPTS, adapted.every, params := greedy(14, prompt_logprobs=0))
    with proposing(llm, "random", outputs):
        outputs += run(llm, PROMPTS, adapted.every, params)
    adapted.assert_right(outputs)


def test_programs_with_adapters_can_be_kept_on_disk(llm):
    assert program_digests(llm)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("data")], ids=["replicated", "sharded"])
def test_a_trainer_on_a_mesh_gives_its_adapter_while_steps_run(llm, adapted, spec):
    (arrays, config), policy = adapted.on_device("dora"), LoRARequest("dora", 9)
    mesh = jax.make_mesh((2, 2), ("data", "tensor"))
    arrays = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    stream = llm.stream(PROMPTS[0], greedy(100), lora_request=adapted.requests["plain"])
    next(stream)
    llm.add_lora(policy, (arrays, config))
    stream.close()
    adapted.assert_right(run(llm, PROMPTS[0], policy))
    llm.sleep(2), llm.wake_up()
    adapted.assert_right(run(llm, PROMPTS[0], policy))


@pytest.mark.parametrize("name", HEADS if IS_EXHAUSTIVE else ["eagle3"])
def test_a_head_drafts_for_a_target_with_adapters(name, tmp_path):
    head = make_head(name)
    adapted = Adapted(tmp_path, head.target, {"ends": FIELDS["ends"]})
    config = ALWAYS | head.save(adapted.folder)
    with adapted.engine(speculative_config=config, **FEW_BUCKETS) as llm:
        use_one_bucket_in_ci(llm)
        with counted_drafts(llm) as counts:
            adapted.assert_right(run(llm, PROMPTS[:2], adapted.every))
        assert counts.drafted


def test_snapshots_and_routed_experts_follow_an_adapters_content(tmp_path):
    fields = {"first": {"kinds": ("projections", "experts")}, "second": {}}
    adapted = Adapted(tmp_path, make_variant("qwen3_next"), fields)
    names = ["first", "second", "first", None]
    [prompt], one_bucket = random_prompts(50), FEW_BUCKETS | {"max_num_seqs": 1}
    with adapted.engine(max_loras=1, enable_return_routed_experts=True, **one_bucket) as llm:
        outputs = run(llm, [prompt] * 4, [adapted.requests[name] for name in names])
    assert [x.num_cached_tokens for x in outputs] == [0, 0, 48, 0]
    adapted.assert_right(outputs)
    for output, name in zip(outputs, names, strict=True):
        assert_routes_match([output], adapted.oracles[name])


def test_the_memory_plan_takes_the_slots_from_the_cache():
    def plan(**keywords):
        usable, options = Usable(*[40 * GIB] * 3), EngineOptions(**keywords)
        return planner_for(model_of("qwen3-8b"), options).plan(usable)

    base, adapted = plan(max_loras=8), plan(enable_lora=True, max_loras=8)
    slot_bytes = 8 * 43_646_976 * 2  # what PEFT counts for rank 16, in bfloat16
    assert (base.capacity.max_loras, adapted.capacity.max_loras) == (0, 8)
    assert slot_bytes <= adapted.weight_bytes - base.weight_bytes < 1.1 * slot_bytes
    assert base.cache_bytes - adapted.cache_bytes > slot_bytes
