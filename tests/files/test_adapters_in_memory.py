"""Adapters from a trainer's memory: PEFT's models and states, and NNX's."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from flax import nnx

from jaxllm import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter, LowRank
from jaxllm.files.adapters.reading import read_adapter
from tests.support.adapters import KINDS, assert_same_model, make_adapter, with_matrices
from tests.support.families import make_variant
from tests.support.folders import open_checkpoint
from tests.support.helpers import assert_nothing_compiles, reference_logits
from tests.support.training import load

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, reference = tmp_path_factory.mktemp("base"), make_variant("qwen3_moe")
    reference.save_pretrained(folder)
    return reference, open_checkpoint(folder).naming, folder


def state_of(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def test_a_peft_model_is_its_folder_in_every_form(base, tmp_path):
    reference, naming, _ = base
    model = make_adapter(reference, tmp_path, kinds=KINDS, alpha_pattern={"down_proj": 1})
    config, digest = model.peft_config["default"], read_adapter(tmp_path, naming).digest
    as_numpy = {name: x.numpy() for name, x in state_of(model).items()}
    forms = [
        *(model, torch.nn.DataParallel(model), torch.compile(model, backend="eager")),
        *((state_of(model), config), (model.state_dict(), config), [as_numpy, config.to_dict()]),
    ]
    adapters = [read_adapter(form, naming) for form in forms]
    assert [adapter.digest for adapter in adapters] == [digest] * len(forms)
    with torch.no_grad():  # an optimizer's step must not reach them
        for tensor in model.parameters():
            tensor.zero_()
    expected = make_adapter(reference, kinds=KINDS, alpha_pattern={"down_proj": 1})
    for adapter in (adapters[0], adapters[-1]):
        assert_same_model(with_matrices(reference, adapter), expected)


def test_the_active_adapter_counts_with_its_present_scale(base):
    reference, naming, _ = base
    model = make_adapter(reference, use_dora=True)
    model.add_adapter("b", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert_same_model(with_matrices(reference, read_adapter(model, naming)), model)
    model.set_adapter("b")
    with peft.helpers.rescale_adapter_scale(model, 0.3):
        assert_same_model(with_matrices(reference, read_adapter(model, naming)), model)
    with pytest.raises(InvalidArgumentError, match="twice; give only one adapter"):
        read_adapter((model.state_dict(), model.peft_config["b"]), naming)
    model.base_model.set_adapter(["default", "b"])
    with pytest.raises(InvalidArgumentError, match="must have one active adapter"):
        read_adapter(model, naming)


def test_a_peft_models_whole_tensors_are_not_passed_over(base):
    model = make_adapter(base[0], modules_to_save=["lm_head"])
    for form in (model, (model.state_dict(), model.peft_config["default"])):
        with pytest.raises(InvalidArgumentError, match=r"replaces 'lm_head\..*weight' whole"):
            read_adapter(form, base[1])


def test_an_adapter_that_transformers_added(base):
    reference, naming, _ = base
    model = make_variant("qwen3_moe")
    model.add_adapter(peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    assert_same_model(with_matrices(reference, read_adapter(model, naming)), model)


def test_pefts_tensors_stay_on_the_device(base):
    reference, naming, _ = base
    model = make_adapter(reference, kinds=KINDS)
    arrays = {name: jnp.asarray(x.numpy()) for name, x in state_of(model).items()}
    adapter, again = (read_adapter((arrays, model.peft_config["default"]), naming) for _ in "12")
    assert all(isinstance(y, jax.Array) for x in adapter.matrices.values() for y in x.arrays)
    assert adapter.digest != again.digest
    assert_same_model(with_matrices(reference, adapter), model)


@pytest.fixture(scope="module")
def module(base):
    model, rngs = load(base[2]), nnx.Rngs(0)
    owners = [(model, "lm_head"), (model.model.layers[1].mlp, "gate")]
    for owner, name in [*owners, (model.model.layers[0].self_attn, "q_proj")]:
        inner, small = getattr(owner, name), nnx.initializers.normal(0.1)
        sizes = inner.in_size, 3, inner.out_size
        setattr(owner, name, nnx.LoRA(*sizes, base_module=inner, b_initializer=small, rngs=rngs))
    return model


@pytest.mark.slow
def test_nnx_gives_its_own_arrays_and_compiles_nothing(base, module, caplog):
    reference, naming, _ = base
    state, token_ids = nnx.state(module, nnx.LoRAParam), list(range(30))
    expected = jax.jit(lambda model: model(token_ids))(module)
    for form in (
        module,
        nnx.state(module),
        state,
        nnx.to_pure_dict(state),
        (state, {"lora_alpha": 3}),
    ):
        with assert_nothing_compiles(caplog):
            adapter = read_adapter(form, naming)
        assert adapter.matrices["lm_head"].a is module.lm_head.lora_a.get_value()
        logits = reference_logits(with_matrices(reference, adapter), token_ids)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    on_host = read_adapter(jax.device_get(state), naming)
    assert not on_host.is_borrowed
    assert_same_model(with_matrices(reference, on_host), with_matrices(reference, adapter))


def test_a_copy_on_the_host_outlives_the_trainers_arrays(base):
    state = {f"{Q}.lora_a": jnp.ones((48, 2)), f"{Q}.lora_b": jnp.ones((2, 96))}
    borrowed = read_adapter(state, base[1])
    kept = pickle.loads(pickle.dumps(borrowed.on_host()))
    state[f"{Q}.lora_a"].delete()
    assert (kept.digest, kept.rank, kept.matrices[Q].a.tolist()) == (
        borrowed.digest,
        2,
        [[1] * 48] * 2,
    )
    assert read_adapter(kept, base[1]) is kept
    with pytest.raises(InvalidArgumentError, match="has been deleted, perhaps by donation"):
        read_adapter(state, base[1])


A, B = np.ones((2, 48), np.float32), np.ones((96, 2), np.float32)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "must be a PEFT folder or hub id, a PEFT model"),
        (torch.nn.Linear(2, 2), "must be a PEFT folder"),
        ("", "must be a folder or a hub id"),
        ({}, "no LoRA matrices"),
        ({f"{Q}.weight": B}, f"no LoRA matrices, but only '{Q}.weight'"),
        ({f"{Q}.lora_A.weight": A, f"{Q}.lora_B.weight": B}, r"give \(tensors, config\)"),
        (({f"{Q}.lora_A.weight": A, f"{Q}.lora_B.weight": B}, {}), "lora_alpha must be"),
        ({f"{Q}.weight_lora_a": A.T, f"{Q}.weight_lora_b": B.T}, "Qwix's scale .* not in a state"),
        ({f"{Q}.lora_a": A, f"{Q}.lora_b": B}, "96 by 48"),
        ({f"{Q}.lora_a": A.T.tolist(), f"{Q}.lora_b": B.T}, "must be an array"),
        (Adapter({Q: LowRank(A, B[:9], 1.0)}, b""), r"but needs \[\(2, 48\), \(96, 2\)\]"),
        (Adapter({"model.norm": LowRank(A, B, 1.0)}, b""), "no such matrix"),
    ],
)
def test_what_is_no_adapter_is_refused(source, message, base):
    with pytest.raises(InvalidArgumentError, match=message):
        read_adapter(source, base[1])


def test_a_traced_adapter_is_refused(base):
    with pytest.raises(InvalidArgumentError, match=r"give it outside jax\.jit"):
        jax.jit(lambda x: read_adapter(x, base[1]))({f"{Q}.lora_a": A.T, f"{Q}.lora_b": B.T})
