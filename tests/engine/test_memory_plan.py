"""How memory is divided, for real models' shapes on a pretend GPU, and what length costs."""

import re
from functools import cache

import pytest

from jaxllm import EngineError, InvalidArgumentError
from jaxllm.cli.model_fit import Machine
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.planning.memory import usable_bytes
from jaxllm.engine.step.inputs import BatchLayout, step_inputs
from jaxllm.files.checkpoint import Checkpoint
from pallas_kernels.window import NO_WINDOW, Window
from tests.kernels.common import HOPPER
from tests.support.engine import capacity_of
from tests.support.families import make_variant
from tests.support.helpers import generate, greedy, random_prompts, small_engine
from tests.support.memory_plans import GIB, plan, planner_for
from tests.support.real_widths import SHAPES


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3.6-27b", "nemotron-3-nano", "gemma-4-26b-a4b"])
def test_262144_tokens_fit_and_add_nothing_to_a_steps_batch(shape):
    short, long = (plan(shape, 139, max_model_len=length) for length in (1024, 262_144))
    assert long.num_pages[NO_WINDOW] * long.page_size >= long.max_model_len == 262_144
    assert long.max_num_seqs == short.max_num_seqs
    layouts = [BatchLayout(x, HOPPER, step_inputs(x, 64, 64, 64), 1) for x in (short, long)]
    assert layouts[0].size == layouts[1].size


def test_a_window_needs_no_more_memory_for_a_longer_context():
    capacity = plan("gemma-4-26b-a4b", max_model_len=262_144, kv_cache_memory_bytes=7 * GIB)
    needed = {capacity.pages_held(Window(1024), length) for length in (16_384, 262_144)}
    assert needed == {(1024 + 8192) // 64 + 1}  # the window and one step
    assert min(needed) <= capacity.num_pages[Window(1024)] < capacity.num_pages[NO_WINDOW] // 20


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3.6-27b", "gemma-4-26b-a4b", "nemotron-3-nano"])
def test_the_length_that_an_error_offers_is_the_longest_that_fits(shape):
    budget = {"kv_cache_memory_bytes": GIB}
    with pytest.raises(InvalidArgumentError, match="does not fit") as error:
        plan(shape, max_model_len=262_144, **budget)
    longest = int(re.search(r"sequence of (\d+) tokens", str(error.value))[1])
    assert plan(shape, max_model_len=longest, **budget).max_model_len == longest
    with pytest.raises(InvalidArgumentError, match="does not fit"):
        plan(shape, max_model_len=longest + 1, **budget)


def test_the_default_length_leaves_room_for_many_sequences(caplog):
    capacity = plan("qwen3.6-27b")
    assert capacity.max_num_seqs > 20
    assert f"max_model_len is {capacity.max_model_len}, not 262144" in caplog.text


def test_the_default_length_does_not_starve_the_windows():
    capacity = plan("gemma-3-27b")
    assert capacity.max_model_len < 131_072
    assert capacity.num_pages[Window(1024)] > 2 * capacity.pages_held(Window(1024), 131_072)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gemma-3-27b", "qwen3-30b-a3b"])
def test_a_little_more_free_memory_gives_the_same_programs(shape):
    plans = [plan(shape, 72 + mebibytes / 1024) for mebibytes in (0, 4, 8, 12)]
    assert len({str(each) for each in plans}) <= 2


@pytest.mark.slow
def test_start_up_says_how_the_cache_was_divided(tmp_path, caplog):
    make_variant("qwen3_5").save_pretrained(tmp_path)
    longer = {"max_position_embeddings": 262_144}
    with small_engine(tmp_path, max_model_len=262_144, hf_overrides=longer) as llm:
        assert len(generate(llm, random_prompts(5), greedy(3))[0].outputs[0].token_ids) == 3
        assert capacity_of(llm).max_model_len == 262_144
    pages = r"[\d,]+ tokens for global attention \([\d.]+ MiB\)"
    assert re.search(f"{pages}; the recurrent state of 4 sequences and 16 snapshots", caplog.text)


def test_sequences_beyond_the_slots_share_still_leave_snapshots():
    capacity = plan("qwen3.6-27b", 139, max_num_seqs=256, max_model_len=32_768)
    assert (capacity.max_num_seqs, capacity.num_snapshots) == (256, 64)


def test_sequences_whose_state_cannot_fit_are_named_as_the_cause():
    with pytest.raises(InvalidArgumentError, match=r"max_num_seqs=256 needs 37\.\d+ GiB"):
        plan("qwen3.6-27b", max_num_seqs=256)


def plan_on_card(shape, card_gib, **keywords):
    """As `jaxllm doctor` makes it: from a quantized config too, and less CUDA's own memory."""
    card, options = Machine.of_size(card_gib), EngineOptions(**keywords)
    memory = planner_for(shape_of(shape), options).plan(usable_bytes(options, card, 1))
    assert memory.weight_bytes + memory.working_bytes + memory.cache_bytes <= card.free_bytes
    return memory


@cache
def shape_of(shape):
    keywords = {"dtype": "bfloat16", "revision": None, "hf_overrides": None, "load_format": "dummy"}
    return Checkpoint(SHAPES / f"{shape}-shape", **keywords).model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "length"), [("gemma-3-27b-w4a16", 20_480), ("gemma-4-26b-a4b-nvfp4", 32_256)]
)
def test_steps_shrink_before_the_context_on_an_rtx_4090(shape, length, caplog):
    memory = plan_on_card(shape, 23.5)
    assert memory.capacity.max_model_len >= length
    assert (memory.capacity.max_num_batched_tokens, memory.capacity.max_num_seqs) == (1024, 32)
    assert memory.weight_bytes + memory.working_bytes + memory.cache_bytes <= 0.92 * 23.5 * GIB
    assert memory.is_tight
    memory.log_notices()
    assert "steps have at most 1024 tokens" in caplog.text


def test_a_large_card_keeps_the_largest_steps():
    memory = plan_on_card("llama-3.1-8b", 79)
    assert (memory.capacity.max_num_batched_tokens, memory.capacity.max_num_seqs) == (8192, 256)
    assert not memory.is_tight
    assert not memory.changes


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    ["gemma-3-27b", "gpt-oss-20b-mxfp4", "qwen3-8b", "nemotron-3-nano", "qwen3.6-27b-fp8"],
)
def test_weights_that_leave_4_gib_get_a_useful_context(shape):
    weights_gib = plan_on_card(shape, 500).weight_bytes / GIB
    for spare_gib in (4, 5.5, 9):
        capacity = plan_on_card(shape, weights_gib + spare_gib).capacity
        assert capacity.max_model_len >= (12_000 if spare_gib == 4 else 16_384)
        assert capacity.max_num_seqs >= (2 if spare_gib == 4 else 4)
        assert capacity.num_snapshots or not capacity.is_recurrent


@pytest.mark.slow
def test_what_the_user_set_does_not_give_way():
    shape = "gemma-3-27b-w4a16"
    assert plan_on_card(shape, 23.5, max_num_seqs=64).capacity.max_num_seqs == 64
    capacity = plan_on_card(shape, 23.5, max_num_batched_tokens=2048).capacity
    assert capacity.max_num_batched_tokens == 2048
    assert plan_on_card(shape, 23.5, max_model_len=45_000).capacity.max_model_len == 45_000
    assert plan_on_card(shape, 19).changes[-1].startswith("for a useful cache, the engine takes")
    with pytest.raises(
        EngineError, match=r"only 15\.20 GiB\. Change or unset gpu_memory_utilization"
    ):
        plan_on_card(shape, 19, gpu_memory_utilization=0.8)
