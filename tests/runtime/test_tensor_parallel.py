"""Engines on 2 and 4 virtual devices, against transformers and against one device."""

import math
import re
from collections import Counter
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from gguf import GGMLQuantizationType as Type
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxllm import InvalidArgumentError, SamplingParams, load_model
from jaxllm.engine.planning.cache import abstract_state
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.layers.embedding import Embedding
from jaxllm.models.inspect import kernel_obstacles
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import total_bytes
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend
from tests.kernels.common import HOPPER
from tests.support.engine import (
    cache_arrays,
    capacity_of,
    compiled_decode_step,
    handle_of,
    held_tensors,
    interrupted,
    model_part_of,
    weights_on_device,
)
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.families import SAMPLED, VARIANTS, make_reference
from tests.support.formats import OTHER_FORMATS, PUBLISHED_FORMATS, save_in_format
from tests.support.gguf_files import write_gguf
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    generate,
    greedy,
    live_bytes,
    random_prompts,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.real_widths import SHAPES, full_config

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(30)
# With 6 experts, 2 devices split them by expert and 4 by width. 4 devices share 2 KV heads.
DIVISIBLE = {
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    **{"n_groups": 4, "mamba_num_heads": 8},
}
FAMILIES = [name for name in SAMPLED if not name.endswith(("-wrapped", "-window"))]
# By default, each way to divide a layer runs at one size.
FAMILY_CASES = [
    *[("qwen2", 2), ("qwen3_moe", 2), ("qwen3_5_moe", 2), ("qwen3_next", 4), ("nemotron_h", 2)],
    *[("gemma4", 2), ("gemma4-small", 4), ("gpt_oss", 2), ("llama4", 4)],
]
FORMATS = PUBLISHED_FORMATS | {name: ("qwen3_moe", *x) for name, x in OTHER_FORMATS.items()}

FORMATS["fp8-partial-blocks"] = ("nemotron_h", *OTHER_FORMATS["fp8-partial-blocks"])
# Each takes seconds, so by default a layout runs at one size, and only on one family.
FORMAT_CASES = [
    *[("fp8-blocks", 4), ("fp8-static", 2), ("modelopt-scout", 4), ("mxfp4", 2)],
    *[("w4a16-zeros", 4), ("gptq-desc-act", 2), ("awq", 4)],
]
if IS_EXHAUSTIVE:
    FAMILY_CASES = [(name, size) for name in FAMILIES for size in (2, 4)]
    FORMAT_CASES = [(name, size) for name in FORMATS for size in (2, 4)]

REAL_SHAPES = sorted(path.name.removesuffix("-shape") for path in SHAPES.glob("*-shape"))
if not IS_EXHAUSTIVE:  # a quantized variant has the same sizes, and its groups must divide too
    FORMS = "fp8", "nvfp4", "mxfp4", "w4a16"
    REAL_SHAPES = [x for x in REAL_SHAPES if not any(f"{x}-{y}" in REAL_SHAPES for y in FORMS)]
AS_IT_IS = {"dtype": "float32", "revision": None, "hf_overrides": None, "load_format": "dummy"}


@cache
def real_model(shape):
    return Checkpoint(SHAPES / f"{shape}-shape", **AS_IT_IS | {"dtype": "bfloat16"}).model


def divisible(variant):
    own = {name: value for name, value in DIVISIBLE.items() if name in VARIANTS[variant][1]}
    return own | {"num_attention_heads": 8}


def make(variant, seed=0):
    model_type, fields = VARIANTS[variant]
    return make_reference(model_type, seed=seed, **fields | divisible(variant))


def engine(folder, size, **keywords):
    """One bucket of each kind, since compiling takes most of these tests' time."""
    defaults = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 2**21}
    return small_engine(folder, tensor_parallel_size=size, **defaults | keywords)


def assert_generates_as(llm, reference):
    assert_matches(generate(llm, PROMPTS, greedy(4)), partial(reference_logprobs, reference))


def assert_right_through_sleep(llm, reference):
    assert_generates_as(llm, reference)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert_generates_as(llm, reference)


def bytes_by_name(llm):
    return {name: tensor.tobytes() for name, tensor in held_tensors(llm).items()}


def collectives(llm):
    """The kind and size of each in the compiled decode step."""
    text = compiled_decode_step(llm).as_text()
    found = re.findall(r"= (\S+) (all-\w+|collective-\w+|reduce-scatter|send|recv)[-\w]*\(", text)
    shapes = (re.search(r"\[([\d,]*)\]", shape)[1] for shape, _ in found)
    sizes = (np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)
    return [(kind, size) for (_, kind), size in zip(found, sizes, strict=True)]


def bytes_by_device(arrays):
    shards = [shard for array in jax.tree.leaves(arrays) for shard in array.addressable_shards]
    devices = {shard.device for shard in shards}
    return {x: sum(shard.data.nbytes for shard in shards if shard.device == x) for x in devices}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    reference, folder = make("llama"), tmp_path_factory.mktemp("llama")
    reference.save_pretrained(folder)
    return folder, reference


@pytest.mark.parametrize(("family", "size"), FAMILY_CASES)
def test_every_family_through_sleep_and_an_update(family, size, tmp_path):
    reference, trained = make(family), make(family, seed=1)
    reference.save_pretrained(tmp_path)
    with engine(tmp_path, size) as llm:
        assert_right_through_sleep(llm, reference)
        llm.update_weights(trained.state_dict())
        assert_generates_as(llm, trained)

        model = model_part_of(llm)
        num_embeddings = sum(isinstance(x, Embedding) for _, x in nnx.iter_modules(model))
        reduced = [count for kind, count in collectives(llm) if kind == "all-reduce"]
        assert 0 < len(reduced) <= 2 * len(model.model.layers) + num_embeddings
        assert max(reduced) <= 2 * model.hidden_size
        # Only the logits are gathered, with their padding.
        [(kind, count)] = [pair for pair in collectives(llm) if pair[0] != "all-reduce"]
        assert kind == "all-gather"
        assert 0 <= count - model.vocab_size < 8 * size


@pytest.mark.parametrize(("name", "size"), FORMAT_CASES)
def test_every_format_through_sleep_and_an_update(name, size, tmp_path):
    # Four devices get whole groups of some matrices' columns, and not of others'.
    sizes = divisible(FORMATS[name][0]) | {"intermediate_size": 128}
    sizes["moe_intermediate_size"] = 256 if "partial" in name else 128
    reference, _ = save_in_format(tmp_path / "first", *FORMATS[name], **sizes)
    with engine(tmp_path / "first", size) as llm:
        assert_right_through_sleep(llm, reference)
        seed = 0 if "desc-act" in name else 1  # another would shuffle the columns otherwise
        trained, tensors = save_in_format(tmp_path / "second", *FORMATS[name], seed=seed, **sizes)
        llm.update_weights(tensors)
        assert_generates_as(llm, trained)
        state = nnx.to_flat_state(nnx.state(load_model(tmp_path / "second", dtype="float32")))
        whole = {".".join(map(str, path)): np.asarray(x[...]).tobytes() for path, x in state}
        assert bytes_by_name(llm) == whole


@pytest.mark.parametrize("size", in_ci([4], [2]))
def test_gguf_through_sleep_and_an_update(size, tmp_path):
    """The MLP has 4 blocks of 256 columns to divide, and attention has one, which it cannot."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 16}
    types = {"attn_q": "Q4_0", "attn_k": "Q5_0", "attn_v": "Q8_0", "up": "Q5_K", "down": "Q6_K"}

    def write(seed):
        reference = make_reference("llama", seed=seed, num_hidden_layers=1, **sizes)
        reference.save_pretrained(tmp_path)
        exact = write_gguf(
            tmp_path,
            tmp_path / f"{seed}.gguf",
            lambda name: Type[next((x for part, x in types.items() if part in name), "Q4_K")],
        )
        reference.load_state_dict({k: torch.tensor(x) for k, x in exact.items()}, strict=False)
        return reference

    reference, trained = write(0), write(1)
    with engine(tmp_path / "0.gguf", size) as llm:
        assert_right_through_sleep(llm, reference)
        llm.update_weights(tmp_path / "1.gguf")
        assert_generates_as(llm, trained)
        # Attention's output is gathered, besides the logits.
        assert [n for kind, n in collectives(llm) if kind == "all-gather"][:-1] == [256]


def test_a_busy_hybrid_engine_draws_what_one_device_draws(tmp_path):
    """With batches, prefix hits, penalties, prompt scores, and requests kept through a sleep."""
    make("qwen3_5").save_pretrained(tmp_path)
    prompts = random_prompts(45, 70)
    params = SamplingParams(max_tokens=9, seed=3, top_k=20, presence_penalty=1, logprobs=1)
    params = [params, greedy(7, prompt_logprobs=1)]
    with engine(tmp_path, 1, max_num_seqs=2) as llm:
        expected = generate(llm, prompts, params)
    with engine(tmp_path, 4, max_num_seqs=2) as llm:
        sleep = partial(handle_of(llm).sleep, 1, "keep")
        with interrupted(llm, prompts, params, 6, sleep) as (outputs, slept):
            assert slept.result().is_sleeping
            llm.wake_up()
            outputs = outputs.result()
        [_, again] = [generate(llm, prompts[0], params[0])[0] for _ in range(2)]
    assert tokens_of(outputs) == tokens_of(expected)
    assert again.num_cached_tokens > 0
    assert tokens_of([again]) == tokens_of(expected[:1])
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            theirs.outputs[0].cumulative_logprob, abs=1e-3
        )
    scores = [
        [next(iter(x.values())).logprob for x in own[1].prompt_logprobs[1:]]
        for own in (outputs, expected)
    ]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_a_device_is_sent_and_holds_only_its_part_and_sleep_frees_all(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.files.tensors._BLOCK_BYTES", 5000)
    fields = VARIANTS["qwen3_5_moe"][1] | divisible("qwen3_5_moe") | {"num_key_value_heads": 4}
    reference = make_reference("qwen3_5_moe_text", **fields | {"num_experts": 8})
    reference.save_pretrained(tmp_path)  # with a tensor for each expert
    whole = total_bytes(nnx.state(load_model(tmp_path, use_tqdm_on_load=False)))
    before, sent, device_put = live_bytes("device"), Counter(), jax.device_put

    def counted_put(values, target, **keywords):
        sent.update(dict.fromkeys(target.device_set, values.nbytes))
        return device_put(values, target, **keywords)

    with mock.patch.object(jax, "device_put", counted_put):
        llm = engine(tmp_path, 4)
    with llm:
        assert_generates_as(llm, reference)
        held = bytes_by_device(weights_on_device(llm))
        assert sent.keys() == held.keys() == set(jax.devices())
        assert max(*sent.values(), *held.values()) < 1.1 * whole / 4
        model = Checkpoint(tmp_path, **AS_IT_IS).model
        cache = total_bytes(abstract_state(model.state_specs(), capacity_of(llm), Backend()))
        assert set(bytes_by_device(cache_arrays(llm)).values()) == {cache // 4}
        llm.sleep(1)
        assert live_bytes("device") == before


@pytest.mark.parametrize("size", in_ci([4], [2, 8]))
@pytest.mark.parametrize("shape", REAL_SHAPES)
def test_real_models_divide_evenly_and_keep_their_kernels(shape, size):
    whole = real_model(shape)
    size = math.gcd(size, full_config(shape)["num_attention_heads"])  # Qwen2.5-7B has 28
    part = split_model(whole, size).model
    assert not kernel_obstacles(part)
    held = [total_bytes(WeightLayout(model, HOPPER).shapes) for model in (part, whole)]
    assert held[0] * size < (1 + size / 40) * held[1]


def test_a_size_that_cannot_work_is_refused_with_those_that_can(tiny_folder):
    with pytest.raises(InvalidArgumentError, match=r"the 6 attention heads.* can be 1, 2$"):
        engine(tiny_folder, 4)
    with pytest.raises(InvalidArgumentError, match=r"neither .* the 2 KV heads.* can be 1, 2, 6$"):
        engine(tiny_folder, 3, hf_overrides={"intermediate_size": 96})
    with pytest.raises(InvalidArgumentError, match=r"needs 8 devices .* has 4.*CPU_DEVICES=8"):
        engine(tiny_folder, 8)
    with pytest.raises(InvalidArgumentError, match=r"recurrent heads.* can be 1, 2, 4, 8$"):
        split_model(real_model("nemotron-3-nano"), 16)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_trainers_mesh_and_arrays_in_any_sharding(kind, llama):
    devices = np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2)
    mesh, trained = Mesh(devices, ("data", "tensor"), axis_types=(kind,) * 2), make("llama", seed=1)
    both = ("data", "tensor")
    specs = {1: [P(), P("data"), P(both)], 2: [P(both), P(None, both), P("tensor", "data"), P()]}
    arrays = {}
    for index, (name, tensor) in enumerate(trained.state_dict().items()):
        tensor.view(-1)[0] = -0.0
        spec = specs[tensor.ndim][index % len(specs[tensor.ndim])]
        arrays[name] = jax.device_put(tensor.numpy(), NamedSharding(mesh, spec))
    arrays["lm_head.weight"] = jax.device_put(arrays["lm_head.weight"], jax.devices()[3])

    for size, used in ((None, devices.flat), (1, devices.flat[:1])):
        with jax.set_mesh(mesh), engine(llama[0], size, mesh=mesh) as llm:
            assert list(weights_on_device(llm)[0].sharding.mesh.devices) == list(used)
            # Every way to the host goes through it.
            with mock.patch.object(type(jnp.zeros(1)), "_value", property(lambda _: 1 / 0)):
                llm.update_weights(arrays)
            assert_generates_as(llm, trained)
            assert bytes_by_name(llm) == {k: np.asarray(x).tobytes() for k, x in arrays.items()}
    assert not any(array.is_deleted() for array in arrays.values())


def test_a_checkpoint_saved_at_one_size_opens_at_another(llama, tmp_path):
    trained = make("llama", seed=1)
    with engine(llama[0], 4) as llm:
        llm.sleep(1)
        llm.update_weights(trained.state_dict())
        llm.save_checkpoint(tmp_path / "saved")
    for size in (1, 2):
        with engine(tmp_path / "saved", size) as llm:
            assert_generates_as(llm, trained)
            assert bytes_by_name(llm) == {
                k: x.numpy().tobytes() for k, x in trained.state_dict().items()
            }


def test_dummy_weights_do_not_depend_on_the_size_and_warm_up_is_complete(llama, caplog):
    with engine(llama[0], 1, load_format="dummy") as llm:
        expected = bytes_by_name(llm)
    with engine(llama[0], 4, load_format="dummy") as llm:
        assert bytes_by_name(llm) == expected
        llm.warm_up()
        with assert_nothing_compiles(caplog):
            llm.update_weights(llama[0])
            assert_right_through_sleep(llm, llama[1])
