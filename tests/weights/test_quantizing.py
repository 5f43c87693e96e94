"""Engines that quantize what they are given, against tensors from each format's own library."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from flax import nnx
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from jaxllm import CheckpointError, InvalidArgumentError, load_model
from jaxllm.files.export.convert import convert
from tests.support import quantizers as q
from tests.support.drafts import make_head
from tests.support.engine import draft_tensors, handle_of, has_draft, held_tensors
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import SAMPLED, make_reference, make_variant
from tests.support.folders import open_checkpoint
from tests.support.formats import (
    PUBLISHED_FORMATS,
    ROUNDED,
    W4A16,
    save_in_format,
    wide_reference,
)
from tests.support.gguf_files import write_gguf
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.published import save_as_published, split_experts
from tests.support.replicas import PAIR, generate_on_each

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(30)
# What `quantization="fp8"` does, by compressed-tensors.
ONLINE = {
    "_proj_(a|b|ba)\\.|lm_head|per_layer_": None,
    "": q.compressed_fp8(strategy="channel"),
}
CASES = [("modelopt-scout", 2), ("fp8-partial-blocks", 2)]
FAMILIES = [("gpt_oss", 2)]
if IS_EXHAUSTIVE:
    CASES = sorted({*CASES, *((name, size) for name in ROUNDED for size in (1, 2))})
    FAMILIES = sorted({*FAMILIES, ("qwen3_next", 2), *((name, 1) for name in SAMPLED)})


def weights_of(llm):
    """Without the scales of inputs, which an unquantized update leaves alone."""
    tensors = held_tensors(llm, lambda name: "input_" not in name or "norm" in name)
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


def assert_holds(llm, expected):
    held = weights_of(llm)
    assert held.keys() == expected.keys()
    assert [name for name in held if held[name] != expected[name]] == []


def assert_generates_as(llm, reference):
    assert_matches(generate(llm, PROMPTS, greedy(4)), partial(reference_logprobs, reference))


def round_to_fp8(model):
    """In place, as `quantization="fp8"` should."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim >= 2 and q.quantizer_for(name, ONLINE):
            is_input_first = tensor.ndim == 3 and model.config.model_type[:6] in (
                "gpt_os",
                "llama4",
            )
            matrices = tensor.mT if is_input_first else tensor
            matrices.copy_(ONLINE[""](matrices.flatten(0, -2))[1].reshape(matrices.shape))
    return model


@pytest.mark.parametrize(("name", "size"), CASES)
def test_every_form_of_update_gives_the_librarys_tensors(name, size, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.files.tensors._BLOCK_BYTES", 2**14)
    save_in_format(tmp_path / "first", *ROUNDED[name])
    save_in_format(tmp_path / "second", *ROUNDED[name], seed=1)
    plain = wide_reference(ROUNDED[name][0], seed=1)
    save_as_published(tmp_path / "plain", plain)
    updates = [tmp_path / "plain", load_model(tmp_path / "plain", use_tqdm_on_load=False)]
    if "scout" not in name:
        apart = split_experts(plain.state_dict())
        updates += [apart, {k: jnp.asarray(x.numpy()) for k, x in apart.items()}]
    with small_engine(tmp_path / "second", tensor_parallel_size=size) as llm:
        expected = weights_of(llm)
        for update in updates:
            llm.update_weights(tmp_path / "first")
            calibrated = held_tensors(llm, lambda x: x.endswith("input_scale"))
            with jax.transfer_guard_device_to_host("disallow"):
                llm.update_weights(update)
            assert_holds(llm, expected)
            np.testing.assert_equal(held_tensors(llm, calibrated.__contains__), calibrated)


def test_parts_of_a_model_come_in_any_order_and_any_state(tmp_path):
    """The files, the host and the device each hold some of the fused and stacked matrices."""
    make_variant("qwen3_moe").save_pretrained(tmp_path / "model")
    rng, current = np.random.default_rng(0), make_variant("qwen3_moe")
    views = split_experts(current.state_dict())
    with small_engine(tmp_path / "model", quantization="fp8") as llm:
        for seed, level in enumerate([2, 1, None, 2], 1):
            other = split_experts(make_variant("qwen3_moe", seed).state_dict())
            names = rng.permutation(sorted(views))[:12]
            update = {name: views[name].copy_(other[name].bfloat16()).bfloat16() for name in names}
            if level:
                llm.sleep(level)
            if seed % 2:
                update = {
                    k: jnp.asarray(x.float().numpy(), jnp.bfloat16) for k, x in update.items()
                }
            llm.update_weights(update)
            llm.save_checkpoint(tmp_path / str(seed))
            llm.wake_up()
        held = weights_of(llm)
        assert_generates_as(llm, round_to_fp8(current))
    with small_engine(tmp_path / str(seed), quantization="fp8") as saved:
        assert_holds(saved, held)


@pytest.mark.parametrize(("variant", "size"), FAMILIES)
def test_fp8_at_load_matches_transformers_through_sleep_and_saving(variant, size, tmp_path):
    (reference := make_variant(variant)).save_pretrained(tmp_path)
    with small_engine(tmp_path, quantization="fp8", tensor_parallel_size=size) as llm:
        held = weights_of(llm)
        llm.sleep(2)
        llm.wake_up()
        assert_holds(llm, held)
        assert_generates_as(llm, round_to_fp8(reference))
        llm.save_checkpoint(tmp_path / "saved")
    for folder, keywords in [(tmp_path / "saved", {}), (tmp_path, {"quantization": "fp8"})]:
        with small_engine(folder, **keywords) as on_one_device:
            assert_holds(on_one_device, held)


def test_fp8_leaves_routers_and_gates_unquantized(tmp_path):
    (reference := make_variant("qwen3_next")).save_pretrained(tmp_path)
    tensors = open_checkpoint(tmp_path, quantization="fp8").open_tensors(0).writes.values()
    matrices = {name for name, x in split_experts(reference.state_dict()).items() if x.ndim > 1}
    expected = {name for name in matrices if q.quantizer_for(name, ONLINE)}
    assert {x.name for x in tensors if x.unquantized} == expected
    assert any("shared_expert_gate" in name for name in matrices - expected)


def test_a_model_that_was_quantized_at_load_converts_to_what_transformers_reads(
    tiny_folder, tmp_path
):
    with small_engine(tiny_folder, quantization="fp8") as llm:
        llm.save_checkpoint(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "back", revision=None, overwrite=False)
    back = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "back",
        quantization_config=transformers.CompressedTensorsConfig(run_compressed=False),
    ).state_dict()
    for name, tensor in round_to_fp8(make_reference("llama")).state_dict().items():
        np.testing.assert_array_equal(back[name], tensor, name)


def test_after_warm_up_quantizing_compiles_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("jaxllm.files.tensors._BLOCK_BYTES", 2**13)
    sizes = {"num_hidden_layers": 1, "mlp_only_layers": []}
    save_as_published(tmp_path, plain := wide_reference("qwen3_moe", 0, **sizes))
    stacked = {name: x.numpy() for name, x in plain.state_dict().items()}
    apart = {name: x.bfloat16() for name, x in split_experts(plain.state_dict()).items()}
    on_device = {name: jnp.asarray(x, jnp.bfloat16) for name, x in stacked.items()}
    few_buckets = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    with small_engine(tmp_path, load_format="dummy", quantization="fp8", **few_buckets) as llm:
        handle_of(llm).warm_up()
        with assert_nothing_compiles(caplog):
            for update in (apart, on_device, stacked, tmp_path):
                llm.update_weights(update)
            llm.sleep(2)
            llm.wake_up()
        assert_generates_as(llm, round_to_fp8(plain))


def test_each_replica_quantizes_and_a_trainers_step_will_do(tiny_folder, tmp_path):
    (reference := make_reference("llama", seed=1)).save_pretrained(tmp_path / "plain")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"params": nnx.state(load_model(tmp_path / "plain"))})
    pair = PAIR | {"distributed_executor_backend": "uni"}
    with small_engine(tiny_folder, quantization="fp8", **pair) as llm:
        for seed, update in [(2, make_reference("llama", seed=2)), (1, tmp_path / "step")]:
            llm.update_weights(update)
            reference = round_to_fp8(make_reference("llama", seed=seed))
            outputs = generate_on_each(llm, PROMPTS * 2, greedy(4))
            assert_matches(outputs, partial(reference_logprobs, reference))


def test_a_native_draft_head_is_quantized_and_saved_with_its_model(tmp_path):
    head = make_head("mtp-qwen3_5")
    config = head.save(tmp_path)
    with small_engine(tmp_path, quantization="fp8", speculative_config=config) as llm:
        llm.update_weights({name: 2 * x for name, x in head.tensors().items()})
        llm.save_checkpoint(tmp_path / "saved")
        assert_generates_as(llm, round_to_fp8(head.target))
    with small_engine(tmp_path / "saved", speculative_config=config) as llm:
        assert has_draft(llm)
        held, name = draft_tensors(llm), "mtp.layers.0.mlp.up_proj.weight"
    values = held[name].astype(np.float32) * held[f"{name}_scale"]
    np.testing.assert_array_equal(values, ONLINE[""](2 * head.tensors()[name])[1])
    np.testing.assert_array_equal(held["mtp.fc.weight"], 2 * head.tensors()["mtp.fc.weight"])


@pytest.mark.parametrize("name", ["mxfp4", "awq", "gptq-desc-act"])
def test_other_layouts_hold_the_values_that_the_libraries_round_to(name, tmp_path):
    """MXFP4 can hold its own values exactly. GPTQ's groups are scattered over the columns."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    reference, stored = save_in_format(tmp_path, *PUBLISHED_FORMATS[name], **one_layer)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": name != "awq"}
    library = q.Compressed("pack-quantized", torch.float16, type="int", **weights)
    update = {key: x.clone() for key, x in reference.state_dict().items()}
    for key, tensor in reference.state_dict().items():
        if key.replace("weight", "qzeros") in stored.keys() - {key}:
            groups = stored.get(key.replace("weight", "g_idx"), torch.zeros(tensor.shape[1]))
            order = groups.argsort(stable=True)
            tensor[:, order] = library(tensor[:, order])[1]
    with small_engine(tmp_path, load_format="dummy", tensor_parallel_size=2) as llm:
        llm.update_weights(update)
        assert_generates_as(llm, reference)


def test_gguf_is_quantized_as_ggml_does_unless_its_type_needs_a_search(tmp_path):
    def save(seed):
        model = wide_reference("qwen3", seed, hidden_size=256, num_hidden_layers=1)
        model.save_pretrained(tmp_path / str(seed))
        types = {"attn_v": Type.Q4_K, "ffn": Type.Q5_1, "attn_q": Type.Q4_0, "": Type.Q8_0}
        type_of = lambda name: next(x for part, x in types.items() if part in name)  # noqa: E731
        write_gguf(tmp_path / str(seed), tmp_path / f"{seed}.gguf", type_of)
        return model.state_dict()

    first, second = save(0), save(1)
    with small_engine(tmp_path / "0.gguf") as llm:
        before = weights_of(llm)
        with pytest.raises(InvalidArgumentError, match=r"v_proj.weight'.*Q4_K.*cannot quantize"):
            llm.update_weights(second)
        assert_holds(llm, before)
        llm.update_weights({name: x for name, x in second.items() if "v_proj" not in name})
        assert weights_of(llm) != before
        llm.update_weights({name: x for name, x in first.items() if "v_proj" not in name})
        assert_holds(llm, before)


@pytest.mark.parametrize(
    ("case", "shapes", "problem"),
    [
        ("awq", {"0.mlp.up_proj.weight": (96, 96)}, "AWQ folds scales.*whole model. It lacks"),
        ("mxfp4", {"0.mlp.experts.1.up_proj.weight": (96, 96)}, "unquantized stacked experts"),
        ("fp8-tensors", {"0.mlp.up_proj.weight": (96, 48)}, r"implies \(96, 96\)"),
        (
            "fp8-tensors",
            {"0.mlp.up_proj.weight": (96, 96), "0.mlp.up_proj.weight_scale": ()},
            "is to be quantized, but the input also has '.*weight_scale'",
        ),
    ],
)
def test_what_cannot_be_quantized_is_refused_before_any_write(case, shapes, problem, tmp_path):
    save_in_format(tmp_path, *PUBLISHED_FORMATS[case])
    update = {f"model.layers.{name}": torch.ones(shape) for name, shape in shapes.items()}
    with small_engine(tmp_path) as llm:
        before = weights_of(llm)
        with pytest.raises(InvalidArgumentError, match=problem):
            llm.update_weights({"model.norm.weight": torch.ones(96)} | update)
        assert_holds(llm, before)


def test_a_quantized_checkpoint_with_one_unquantized_expert_is_still_refused(tmp_path):
    _, tensors = save_in_format(tmp_path, "qwen3_moe", *W4A16)
    module = "model.layers.1.mlp.experts.3.up_proj."
    tensors = {name: x for name, x in tensors.items() if not name.startswith(module)}
    save_file(tensors | {f"{module}weight": torch.ones(32, 96)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"experts\.3\.up_proj\.weight"):
        small_engine(tmp_path)
