"""`update_weights`, against transformers with the same weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import save_file

import jaxllm
from jaxllm import EngineError, InvalidArgumentError, WeightsMissingError, WeightVersionSpan
from jaxllm.runtime.memory import moves
from jaxllm.weights import loader
from tests.support.engine import handle_of, interrupted
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_variant
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    failing_transfer,
    generate,
    greedy,
    live_bytes,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.published import split_experts

VARIANT = "qwen3_5_moe"  # fused projections, rearranged convolutions and stacked experts
PROMPTS = random_prompts(50, 3)
KEY, NORM = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"
EXPERT = "model.layers.0.mlp.experts.4.up_proj.weight"
BASE, TRAINED = (make_variant(VARIANT, seed) for seed in (0, 1))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("updates")
    BASE.save_pretrained(root / "base", save_original_format=False)  # with stacked experts
    TRAINED.save_pretrained(root / "trained")
    return root


@pytest.fixture(scope="module")
def shared_llm(folders):
    with small_engine(folders / "base") as llm:
        yield llm


@pytest.fixture
def llm(shared_llm, folders):
    shared_llm.wake_up()
    shared_llm.update_weights(folders / "base", weight_version="base")
    generate(shared_llm, PROMPTS)  # so that stale prefixes would show
    return shared_llm


def converted(convert, model=TRAINED):
    return {name: convert(tensor.numpy().copy()) for name, tensor in model.state_dict().items()}


def assert_runs(llm, model):
    assert_matches(generate(llm, PROMPTS), partial(reference_logprobs, model))


def blend(*names):
    """The base model with these tensors trained, and the update that makes it."""
    model, trained = make_variant(VARIANT), split_experts(TRAINED.state_dict())
    for name in names:
        split_experts(model.state_dict())[name].copy_(trained[name])
    return model, {name: trained[name] for name in names}


def load(folder):
    return jaxllm.load_model(folder, use_tqdm_on_load=False)


FORMS = {
    "jax": lambda _: converted(jnp.asarray),
    "pinned jax": lambda _: jaxllm.offload(converted(jnp.asarray)),
    "numpy float64, column-major": lambda _: converted(partial(np.asfortranarray, dtype=float)),
    "torch module": lambda _: TRAINED,
    "torch parameters": lambda _: TRAINED.named_parameters(),
    "experts apart": lambda _: list(split_experts(TRAINED.state_dict()).items()),
    "module": load,
    "state": lambda folder: nnx.state(load(folder), nnx.Param),
    "flat state": lambda folder: nnx.to_flat_state(nnx.state(load(folder))),
    "pure dict": lambda folder: nnx.to_pure_dict(nnx.state(load(folder))),
    "folder": str,
    "file": lambda folder: folder / "model.safetensors",
}
# Once its tensors are found, every other form takes the path of one of these.
ALSO_ASLEEP = "jax", "pinned jax", "torch module", "experts apart", "folder"


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_awake_and_asleep(llm, folders, form):
    for level in (None, 1, 2) if IS_EXHAUSTIVE or form in ALSO_ASLEEP else [None]:
        llm.update_weights(folders / "base")
        llm.sleep(level) if level else generate(llm, PROMPTS)
        llm.update_weights(FORMS[form](folders / "trained"))
        llm.wake_up()
        assert_runs(llm, TRAINED)


def test_it_equals_a_fresh_engine_and_says_which_version_it_is(llm, folders):
    with small_engine(folders / "trained") as fresh:
        assert fresh.get_weight_version() == "default"
        expected = generate(fresh, PROMPTS)
        update = partial(fresh.update_weights, {NORM: np.ones(48)})
        versions = [update(weight_version=name) for name in (None, 2, None, "best", None)]
        assert versions == ["1", "2", "3", "best", "4"]
        steps = [np.int64(7), np.array(8), jnp.int32(9), torch.tensor(10)]
        assert [update(weight_version=step) for step in steps] == ["7", "8", "9", "10"]
        for bad in (jnp.float32(1), torch.tensor(True), jnp.ones(1, int), jax.random.key(0)):
            with pytest.raises(InvalidArgumentError, match="weight_version"):
                update(weight_version=bad)
    assert llm.update_weights(TRAINED.state_dict(), weight_version=70) == "70"
    for output, wanted in zip(generate(llm, PROMPTS), expected, strict=True):
        assert output.num_cached_tokens == 0
        assert output.outputs[0].logprobs == wanted.outputs[0].logprobs
        assert output.outputs[0].weight_versions == [WeightVersionSpan("70", 0, 12)]


def test_torch_bfloat16_is_read_exactly(llm):
    rounded = make_variant(VARIANT, 1)
    halves = {name: tensor.bfloat16() for name, tensor in rounded.state_dict().items()}
    rounded.load_state_dict(halves)
    llm.update_weights(halves)
    assert_runs(llm, rounded)


def test_tensors_larger_than_a_block(llm, folders, monkeypatch):
    monkeypatch.setattr("jaxllm.files.tensors._BLOCK_BYTES", 1100)
    monkeypatch.setattr(loader, "_BYTES_IN_TRANSIT", 3000)
    llm.update_weights(folders / "trained")
    assert_runs(llm, TRAINED)
    llm.update_weights(BASE.state_dict())
    assert_runs(llm, BASE)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_part_of_a_fused_or_stacked_array_leaves_the_rest(llm, level, convert):
    model, update = blend(KEY, EXPERT)
    llm.sleep(level)
    for name, tensor in update.items():
        llm.update_weights({name: convert(tensor.numpy())})
    llm.sleep(1)
    llm.wake_up()
    assert_runs(llm, model)


def test_the_caller_keeps_its_arrays_and_may_change_them(llm):
    on_host, on_device = converted(np.asarray), converted(jnp.asarray)
    llm.update_weights(on_device)
    llm.sleep(2)
    assert not any(array.is_deleted() for array in on_device.values())
    llm.wake_up()
    llm.update_weights(on_host | {NORM: on_device[NORM]})
    for array in on_host.values():
        array.fill(np.nan)
    moves.delete_arrays(on_device)
    assert_runs(llm, TRAINED)


@pytest.mark.slow
def test_a_sleeping_engine_leaves_arrays_on_the_side_that_they_come_from(llm):
    on_device = converted(jnp.asarray)
    size = sum(array.nbytes for array in on_device.values())
    for update, growth in ((on_device, [size, 0]), (converted(np.asarray), [0, size])):
        llm.sleep(2)
        before = np.array([live_bytes("device"), live_bytes("pinned_host")])
        llm.update_weights(update)
        assert ([live_bytes("device"), live_bytes("pinned_host")] - before).tolist() == growth
        assert llm.is_sleeping()


def test_an_update_that_the_host_cannot_hold_changes_nothing(llm, monkeypatch):
    llm.sleep(2)
    monkeypatch.setattr(moves, "available_host_bytes", lambda: 1000)
    with pytest.raises(EngineError, match=r"host memory.*wake_up\(\[\"weights\"\]\)"):
        llm.update_weights(TRAINED.state_dict())
    llm.wake_up()
    assert_runs(llm, BASE)


def test_level_2_never_brings_back_what_an_update_replaced(llm):
    model, update = blend(KEY, EXPERT)
    llm.update_weights(update)
    llm.sleep(2)
    assert llm.wake_up().missing_weights == (EXPERT, KEY)
    for name in (EXPERT, KEY):
        with pytest.raises(WeightsMissingError, match=rf"lacks '{name}'.*update_weights"):
            generate(llm, PROMPTS)
        llm.update_weights({name: update[name]})
    assert_runs(llm, model)


def test_after_level_2_a_part_does_not_pass_for_the_whole(llm):
    llm.update_weights(TRAINED.state_dict())
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.update_weights({NORM: TRAINED.state_dict()[NORM]})
    assert set(llm.wake_up().missing_weights) == TRAINED.state_dict().keys() - {NORM}
    with pytest.raises(WeightsMissingError, match=r"'lm_head\.weight'.* and \d+ more"):
        generate(llm, PROMPTS)


def test_level_2_reads_the_file_of_an_update_for_as_long_as_it_lasts(llm, tmp_path):
    model, update = blend(KEY)
    save_file(update, file := tmp_path / "part.safetensors")
    llm.update_weights(file)
    llm.sleep(2)
    llm.wake_up()
    assert_runs(llm, model)
    file.unlink()
    llm.sleep(2)
    assert llm.wake_up().missing_weights == (KEY,)


def test_a_generator_may_change_or_free_what_it_has_yielded(llm):
    class Buckets:
        def __iter__(self):
            buffer = np.empty(10**5, np.float32)
            for name, tensor in TRAINED.state_dict().items():
                view = buffer[: tensor.numel()].reshape(tensor.shape)
                view[...] = tensor.numpy()
                yield name, view

    def gathered():
        for name, tensor in BASE.state_dict().items():
            yield f"module._orig_mod.{name}", (whole := tensor.clone())
            whole.untyped_storage().resize_(0)

    for update, model in ((Buckets(), TRAINED), (gathered(), BASE)):
        llm.update_weights(update)
        assert_runs(llm, model)


def test_a_folder_that_is_still_being_saved_is_refused(llm, tmp_path):
    TRAINED.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    max(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(InvalidArgumentError, match=r"has no model-\d+-of-.*save unfinished"):
        llm.update_weights(tmp_path)
    assert_runs(llm, BASE)


def deleted():
    array = jnp.ones(48)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [("model.nrom.weight", np.ones(48))], "nrom.*nearest name is 'model.norm.weight'"),
        (lambda: [(KEY, np.ones((48, 64)))], r"shape \(48, 64\).*implies \(64, 48\)"),
        (lambda: [(NORM, np.ones(48, np.int8))], "int8"),
        (lambda: [(NORM, torch.ones(48).to(torch.float8_e4m3fn))], "float8"),
        (lambda: [(NORM, torch.ones(48, device="meta"))], "meta device"),
        (lambda: [(NORM, [1.0] * 48)], "an array from JAX, NumPy or torch"),
        (lambda: [(NORM, deleted())], "deleted"),
        (lambda: [(NORM, np.ones(48)), (NORM, np.ones(48))], "twice"),
        (lambda: [NORM], "a name and an array"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_one_bad_tensor_changes_nothing(llm, make, message):
    def update():
        yield "lm_head.weight", TRAINED.lm_head.weight
        yield from make()

    with pytest.raises(InvalidArgumentError, match=message):
        llm.update_weights(update())
    assert llm.get_weight_version() == "base"
    assert_runs(llm, BASE)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(None, "a mapping"), (np.ones(3), "a mapping"), ({}, "empty"), ("no/such", "no folder")],
    ids=str,
)
def test_what_is_not_an_update_is_refused(llm, weights, message):
    with pytest.raises(InvalidArgumentError, match=message):
        llm.update_weights(weights)


def test_an_update_inside_jit_is_refused(llm):
    with pytest.raises(InvalidArgumentError, match="outside jax"):
        jax.jit(llm.update_weights)({NORM: np.ones(48)})


def test_after_a_failure_midway_it_refuses_until_the_update_is_repeated(llm):
    pause = partial(handle_of(llm).sleep, 0, "keep")
    with interrupted(llm, PROMPTS, greedy(), 3, pause) as (kept, _):
        with failing_transfer(9), pytest.raises(EngineError, match="out of memory"):
            llm.update_weights(TRAINED.state_dict())
        llm.wake_up()
        assert isinstance(kept.exception(), WeightsMissingError)
    with pytest.raises(WeightsMissingError):
        generate(llm, PROMPTS)
    llm.update_weights(TRAINED.state_dict())
    assert_runs(llm, TRAINED)


@pytest.mark.parametrize("level", [None, 1])
def test_running_requests_go_on_with_the_new_weights_alone(llm, level):
    actions = [partial(handle_of(llm).update_weights, TRAINED.state_dict(), "new")]
    if level:
        actions = [partial(handle_of(llm).sleep, level, "keep"), *actions]
    prompts, params = random_prompts(5, 200), greedy(20, prompt_logprobs=1)
    with interrupted(llm, prompts, params, 4, *actions) as (outputs, *_):
        llm.wake_up()
        decoding, prefilling = outputs.result()
    assert_matches([prefilling], partial(reference_logprobs, TRAINED))
    spans = decoding.outputs[0].weight_versions
    assert spans == [WeightVersionSpan("base", 0, 4), WeightVersionSpan("new", 4, 20)]

    def by_version(token_ids):
        old, new = (reference_logprobs(model, token_ids) for model in (BASE, TRAINED))
        return np.concatenate([old[:8], new[8:]])

    assert_matches([decoding], by_version)


@pytest.mark.slow
def test_tied_weights_come_under_either_name_and_nothing_compiles(tmp_path, caplog):
    base, trained = (make_variant("qwen3", seed) for seed in (0, 1))
    base.save_pretrained(tmp_path)
    on_device = converted(jnp.asarray, trained)
    halves = converted(partial(jnp.asarray, dtype=jnp.bfloat16), trained)
    untied = on_device | {"lm_head.weight": on_device["lm_head.weight"] + 1}
    with small_engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        llm.warm_up()
        with assert_nothing_compiles(caplog):
            with pytest.raises(InvalidArgumentError, match="but they differ"):
                llm.update_weights(untied)
            llm.update_weights(halves)
            llm.update_weights(iter(base.state_dict().items()))
            assert_runs(llm, base)
            del on_device["model.embed_tokens.weight"]
            sleep = partial(handle_of(llm).sleep, 1, "keep")
            with interrupted(llm, PROMPTS, greedy(), 6, sleep):
                llm.wake_up()
            llm.sleep(2)
            llm.update_weights(on_device)
            llm.wake_up()
            assert_runs(llm, trained)
