"""When steps have drafts, for real models' shapes and by the governor's own estimate of time."""

import random
from functools import partial

import pytest

from jaxllm.engine.drafting import attach_draft
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.scheduling.capacity import Capacity, pick_bucket
from jaxllm.engine.scheduling.scheduler import Chunk, Plan
from jaxllm.engine.speculation.costs import StepCosts
from jaxllm.engine.speculation.governor import Governor
from jaxllm.engine.speculative_config import DraftRules
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.models.drafts.ngram import NGram
from jaxllm.models.drafts.small_model import SmallModel
from tests.kernels.common import HOPPER, abstract_model
from tests.support.real_widths import SHAPES, full_config

NUM_DRAFTS, LENGTH = 3, 1000
CAPACITY = Capacity(8192, 256, 8192, HOPPER.page_size, {}, num_drafts=NUM_DRAFTS)


@pytest.fixture(scope="module", params=["ngram", "draft_model"])
def costs(request, tmp_path_factory):
    config, folder = full_config("llama-3.1-8b"), tmp_path_factory.mktemp("shape")
    model, small = (abstract_model(x, folder) for x in (config, config | {"num_hidden_layers": 2}))
    is_ngram = request.param == "ngram"
    model.attach(NGram(NUM_DRAFTS, 2, 4, 8192) if is_ngram else SmallModel(NUM_DRAFTS, small))
    return StepCosts(model, CAPACITY, HOPPER, is_gpu=True)


def start(costs, rules=None, has_draft=True, buckets=CAPACITY.sequence_buckets):
    ready = partial(pick_bucket, buckets)
    return Governor(rules or DraftRules(), CAPACITY, costs, ready, lambda: has_draft)


def decoding(size):
    return Plan([Chunk(None, LENGTH - 1, LENGTH, is_decoding=True)] * size, num_tokens=size)


def speed_up(governor, costs, size, chance, num_steps=1000):
    """Each draft is accepted with that chance if the one before was."""
    rng, plan, sizes = random.Random(0), decoding(size), (size, size, LENGTH)
    seconds = num_tokens = 0
    for _ in range(num_steps):
        count = governor.num_drafts(plan, size)
        seconds += costs.step(*sizes) + bool(count) * costs.drafts(*sizes)
        num_tokens += size
        for _ in range(size if count else 0):
            governor.note(kept := next((n for n in range(count) if rng.random() > chance), count))
            num_tokens += kept
    return num_tokens / size * costs.step(*sizes) / seconds


def test_the_estimate_is_near_the_measured_step(costs):
    """Of Llama-3.1-8B on an H100."""
    assert costs.step(1, 1, 128) == pytest.approx(5.6e-3, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "method", "size", "slowdown"),
    [
        ("qwen3-8b-eagle3", "eagle3", 1, 3 * 2.30 / 5.88),
        ("qwen3.6-27b-fp8", "mtp", 1, 3 * 5.02 / 11.25),
        ("qwen3.6-27b-fp8", "mtp", 64, 3 * 12.64 / 23.71),
    ],
)
def test_the_estimate_of_a_heads_drafts_is_near_an_h100s(shape, method, size, slowdown):
    config = {"method": method, "num_speculative_tokens": NUM_DRAFTS}
    options = EngineOptions.from_keywords({"speculative_config": config, "load_format": "dummy"})
    folder = SHAPES / f"{shape}-shape"
    target = Checkpoint(
        folder, dtype="bfloat16", revision=None, hf_overrides=None, load_format="dummy"
    )
    costs = StepCosts(attach_draft(target, options, None, 1)[0].model, CAPACITY, HOPPER, True)
    sizes = size, size, LENGTH
    assert 1 + costs.drafts(*sizes) / costs.step(*sizes) == pytest.approx(slowdown, rel=0.1)


def test_a_small_model_pays_for_drafts_with_the_hosts_time(tmp_path):
    """SmolLM2-360M took 2.0 ms a step on an H100, where its weights need a quarter of one."""
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "vocab_size": 49152}
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64}
    model = abstract_model(full_config("llama-3.1-8b") | sizes | heads, tmp_path)
    model.attach(NGram(NUM_DRAFTS, 2, 4, 8192))
    costs = StepCosts(model, CAPACITY, HOPPER, is_gpu=True)
    assert costs.step(1, 1, 128) == pytest.approx(2.0e-3, rel=0.1)
    assert costs.drafts(1, 1, 128) > 0.25 * costs.step(1, 1, 128)


def test_a_draft_that_must_be_nearly_always_right_is_not_tried(tmp_path):
    """As with SmolLM2, where the host sets the pace and the draft has nearly as many layers."""
    narrow = full_config("llama-3.1-8b") | {"hidden_size": 256, "intermediate_size": 256}
    model, small = (abstract_model(narrow | {"num_hidden_layers": n}, tmp_path) for n in (32, 30))
    model.attach(SmallModel(NUM_DRAFTS, small))
    costs = StepCosts(model, CAPACITY, HOPPER, is_gpu=True)
    assert costs.drafts(1, 1, LENGTH) < 0.9 * NUM_DRAFTS * costs.step(1, 1, LENGTH)
    assert start(costs).num_drafts(decoding(1), 1) == 0


@pytest.mark.parametrize("size", [1, 8, 64, 128])
@pytest.mark.parametrize("chance", [0, 0.1, 0.3, 0.5, 0.8, 1])
def test_it_loses_little_to_the_better_of_always_and_never(costs, size, chance):
    always = speed_up(start(costs, DraftRules(((1, 256, NUM_DRAFTS),))), costs, size, chance)
    assert speed_up(start(costs), costs, size, chance) > max(0.97, 0.9 * always)


def test_drafts_come_back_when_the_text_becomes_easy(costs):
    governor = start(costs)
    speed_up(governor, costs, 1, 0)
    assert speed_up(governor, costs, 1, 0.9) > 0.8 * speed_up(start(costs), costs, 1, 0.9) > 1.2


def test_a_schedule_overrules_the_estimate(costs):
    governor = start(costs, DraftRules(((1, 2, 3), (3, 8, 1), (9, 256, 0))))
    speed_up(governor, costs, 1, 0)
    assert [governor.num_drafts(decoding(n), n) for n in (1, 2, 3, 8, 9)] == [3, 3, 1, 1, 0]


def test_no_drafts_without_their_programs_or_weights(costs):
    assert start(costs).num_drafts(decoding(1), 1) == NUM_DRAFTS
    assert start(costs).num_drafts(decoding(129), 129) == 0
    assert start(costs, buckets=[256]).num_drafts(decoding(1), 1) == 0
    assert start(costs, has_draft=False).num_drafts(decoding(1), 1) == 0


def test_little_is_lost_when_the_text_stops_being_easy(costs):
    governor = start(costs)
    speed_up(governor, costs, 1, 1)
    assert speed_up(governor, costs, 1, 0, num_steps=300) > 0.95


def test_a_prompt_leaves_the_account_as_it_was(tmp_path):
    """Drafts add little to a prompt's step, which reads every expert anyway."""
    model = abstract_model(full_config("gpt-oss-20b"), tmp_path)
    model.attach(NGram(NUM_DRAFTS, 2, 4, 8192))
    governor = start(StepCosts(model, CAPACITY, HOPPER, is_gpu=True))
    assert governor.num_drafts(Plan([Chunk(None, 0, LENGTH)], num_tokens=LENGTH), 0) == 0
    assert all(governor.num_drafts(decoding(1), 1) for _ in range(9))
