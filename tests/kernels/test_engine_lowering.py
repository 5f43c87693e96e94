"""The engine's whole step, kernels included, lowers for CUDA at real widths."""

import re
from dataclasses import replace
from functools import partial

import jax
import pytest

from jaxllm.engine.planning.cache import StateCosts
from jaxllm.engine.requests.routed_experts import route_spec
from jaxllm.engine.scheduling.capacity import Capacity, MediaCapacity
from jaxllm.engine.speculation.programs import SpeculativePrograms
from jaxllm.engine.speculative_config import DraftRules
from jaxllm.engine.step.programs import Programs
from jaxllm.models.drafts.ngram import NGram
from jaxllm.models.inspect import kernel_obstacles
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import Devices
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.adapter_slots.limits import SlotLimits
from jaxllm.weights.layout import WeightLayout
from tests.kernels.common import HOPPER, PORTABLE, abstract_model, needs_mosaic
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.real_widths import CUT_DOWN, QUANTIZED, cut_down_config

pytestmark = needs_mosaic


def decode_or_mixed(*families):
    """CI takes the two kinds of step in turn, and an exhaustive run takes both for each family."""
    decode, mixed = ([(x, key) for x in families] for key in (("decode", 1), ("mixed", 512)))
    cases = in_ci(mixed[::2] + decode[1::2], mixed[1::2] + decode[::2])
    return pytest.mark.parametrize(("family", "key"), cases, ids=str)


def lower_step(
    model, key, size=1, backend=HOPPER, route=None, limits=None, splits=None, media=None
):
    pools = dict.fromkeys(StateCosts(model, backend).page_bytes, 6000)
    num_drafts = model.proposer.num_drafts if model.proposer else 0
    capacity = Capacity(131_072, 256, 8192, backend.page_size, pools, num_drafts=num_drafts)
    capacity = replace(capacity, media=media)
    programs = partial(SpeculativePrograms, DraftRules()) if num_drafts else Programs
    layout, adapters = WeightLayout(model, backend), None
    if limits:
        adapters = AdapterLayout(layout, splits or {}, limits)
        capacity = replace(capacity, max_loras=limits.num_slots)
    table = programs(model, layout, capacity, backend, (), 20, route, adapters).table
    return Devices(jax.devices()[:size]).lower(table[key], "step", "cuda").as_text()


def lower(family, key, folder, size=1, num_drafts=0, backend=HOPPER, media=None):
    model = abstract_model(cut_down_config(family), folder)
    if num_drafts:
        model.attach(NGram(num_drafts, 2, 5, 131_072))
    model = split_model(model, size).model
    assert not kernel_obstacles(model)
    text = lower_step(model, key, size, backend, media=media)
    # The state and the page tables are updated in place, and so are a decode step's results.
    results = 0 if key[0] == "mixed" else 2
    assert (
        text.count("tf.aliasing_output") == len(jax.tree.leaves(model.state_specs())) + 1 + results
    )
    # Any other scatter of 16 bits is a compare-and-swap loop, which padding makes very slow.
    for attributes, dtype in re.findall(r'stablehlo.scatter"(.*)\n.*?tensor<(\w+)>', text):
        assert dtype in ("i32", "f32") or "unique_indices = true" in attributes
    return text


@pytest.mark.parametrize(
    ("key", "num_matmuls"), [(("decode", 1), 5), (("decode", 256), 0), (("mixed", 128), 0)], ids=str
)
def test_layers_share_one_copy_of_a_kernel(key, num_matmuls, tmp_path):
    """Or lowering would take a second for each."""
    assert lower("llama", key, tmp_path).count("custom_call @mosaic_gpu") == 1 + num_matmuls


def test_a_decode_step_writes_its_routed_experts_in_place(tmp_path):
    model = abstract_model(cut_down_config("gpt_oss"), tmp_path)
    route = route_spec(model)
    text = lower_step(model, ("decode", 8), route=route)
    assert re.search(rf"tensor<8x{route.shape[0]}x4xui8> {{[^%]*tf.aliasing_output", text)


@decode_or_mixed("qwen3_next", "nemotron_h", "gemma4", "gpt_oss", "llama4", "gpt_oss-quantized")
def test_every_kind_of_layer_lowers_to_its_kernel_on_four_devices(family, key, tmp_path):
    text = lower(family, key, tmp_path, size=4)
    assert (
        0
        < text.count("stablehlo.all_reduce")
        <= 2 * cut_down_config(family)["num_hidden_layers"] + 1
    )
    assert text.count("custom_call @mosaic_gpu") >= 4
    assert "stablehlo.while" not in text  # a twin would bring one


@decode_or_mixed("qwen2", "ministral3", "gemma4_unified")
def test_a_family_that_is_shaped_like_another_lowers_to_the_kernels(family, key, tmp_path):
    text = lower(family, key, tmp_path)
    assert "custom_call @mosaic_gpu" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("family", "key", "num_drafts", "backend"),
    [
        ("qwen3_5-quantized", ("verify", 4), 3, HOPPER),
        ("qwen3_5", ("mixed", 512), 3, HOPPER),
        ("nemotron_h", ("verify", 20), 4, PORTABLE),
        ("gemma4", ("verify", 3), 2, HOPPER),
        ("gpt_oss-quantized", ("verify", 512), 15, HOPPER),
    ],
)
def test_steps_with_drafts_lower_to_the_kernels(family, key, num_drafts, backend, tmp_path):
    text = lower(family, key, tmp_path, num_drafts=num_drafts, backend=backend)
    assert "custom_call @mosaic_gpu" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("family", "key", "num_drafts"),
    [
        ("gemma3", ("mixed", 512), 0),
        ("qwen3_5", ("mixed", 512), 3),
        ("qwen3_5", ("decode", 1), 0),
        ("qwen3_5", ("verify", 4), 3),
    ][: None if IS_EXHAUSTIVE else 1],
)
def test_steps_with_media_lower_to_the_kernels(family, key, num_drafts, tmp_path):
    media = MediaCapacity(1024, family == "qwen3_5", family == "gemma3")
    text = lower(family, key, tmp_path, num_drafts=num_drafts, media=media)
    assert "custom_call @mosaic_gpu" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("family", "changes", "kernels"),
    [
        # One layer of attention in two.
        ("gemma4", {"global_head_dim": 576}, {"paged_attention": 1, "grouped_matmul": 2}),
        (
            "nemotron_h",
            {"ssm_state_size": 256},
            {"paged_attention": 1, "grouped_matmul": 2, "causal_conv": 1},
        ),
        (
            "nemotron_h",
            {"moe_intermediate_size": 96, "conv_kernel": 9},
            {"paged_attention": 1, "recurrent_update": 1},
        ),
    ],
    ids=["attention", "recurrence", "experts-and-convolution"],
)
def test_other_layers_keep_their_kernels_beside_one_that_has_none(
    family, changes, kernels, tmp_path
):
    text = lower_step(abstract_model(cut_down_config(family) | changes, tmp_path), ("decode", 64))
    calls = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    kernels = kernels | {"spread_tokens": 1, "top_k": 1, "group_pairs": 1}
    # A call also holds the paths of its source.
    assert {name: sum(f"{name}_mosaic" in call for call in calls) for name in kernels} == kernels
    assert len(calls) == sum(kernels.values())


@pytest.mark.parametrize(("key", "num_kernels"), [(("decode", 1), 5), (("decode", 64), 8)], ids=str)
def test_layers_share_the_adapters_kernels_and_one_token_needs_none(key, num_kernels, tmp_path):
    model = abstract_model(cut_down_config("llama"), tmp_path)
    text = lower_step(model, key, limits=SlotLimits(8, 16))
    assert text.count("custom_call @mosaic_gpu") == 1 + num_kernels


@pytest.mark.parametrize(
    ("family", "key", "num_slots", "backend"),
    [
        ("qwen3_5_moe", ("decode", 2), 1, HOPPER),
        ("gpt_oss-quantized", ("decode", 16), 5, PORTABLE),
        ("qwen3_5-quantized", ("mixed", 512), 2, replace(HOPPER, fp8_activations=True)),
        ("qwen3_moe", ("mixed", 2048), 4, HOPPER),
    ][: None if IS_EXHAUSTIVE else 1],
)
def test_adapters_need_no_further_collective(family, key, num_slots, backend, tmp_path):
    model, splits = split_model(abstract_model(cut_down_config(family), tmp_path), 2)
    limits = SlotLimits(num_slots, 16, has_embeddings=True)
    plain, text = (lower_step(model, key, 2, backend, None, x, splits) for x in (None, limits))
    for name in ("all_reduce", "all_gather", "all_to_all", "collective_permute", "while"):
        assert text.count(f"stablehlo.{name}") == plain.count(f"stablehlo.{name}")
    assert ("low_rank_expand_mosaic" in text) != backend.portable
    assert "low_rank_expand_mosaic" not in plain


_INVARIANT_STEPS = [("qwen3_5_moe", ("decode", 1), HOPPER)]
_OTHER_INVARIANT_STEPS = [
    (family, key, backend)
    for family in (*CUT_DOWN, *(f"{x}-quantized" for x in QUANTIZED))
    for key, backend in ((("decode", 2), PORTABLE), (("mixed", 2048), HOPPER))
]


@pytest.mark.parametrize(
    ("family", "key", "backend"),
    in_ci(_INVARIANT_STEPS, _OTHER_INVARIANT_STEPS),
    ids=lambda x: str(x).replace(" ", "-"),
)
def test_batch_invariance_leaves_xla_no_sum_to_order(family, key, backend, tmp_path):
    text = lower(family, key, tmp_path, backend=replace(backend, invariant=True))
    sums = (
        r"stablehlo.(?:dot_general|convolution|reduce\(.*applies stablehlo.add).*-> tensor<\w*f\d+>"
    )
    assert re.findall(sums, text) == []
    if family == "llama":
        assert re.findall(sums, lower(family, key, tmp_path, backend=backend))
