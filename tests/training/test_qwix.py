"""Qwix's LoRA, against weights into which it is merged. It runs where Qwix is installed."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from jaxllm import LLM, InvalidArgumentError, LoRARequest
from jaxllm.files.adapters.merging import read_changes
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.files.adapters.trainers import from_memory
from jaxllm.files.checkpoint import Checkpoint
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.rollouts import ENGINE, roll_out
from tests.support.training import by_name, load, logprobs_and_gradients, relative_error

qwix = pytest.importorskip("qwix")
pytestmark = pytest.mark.slow

CONFIG = {
    **{"model_type": "qwen3_moe", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mlp_only_layers": [0],
}
TOKENS, WEIGHTS = np.arange(24).reshape(2, 12), np.ones((2, 11), np.float32)


@pytest.mark.parametrize("axis_type", in_ci([AxisType.Auto, AxisType.Explicit], [None]), ids=str)
def test_lora_on_every_projection(axis_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    mesh = axis_type and jax.make_mesh((2,), ("fsdp",), (axis_type,), devices=jax.devices("cpu"))
    base, merged = (load(tmp_path, load_format="dummy", mesh=x) for x in (mesh, None))
    small = nnx.initializers.normal(0.05)
    provider = qwix.LoraProvider(module_path=".*", rank=2, alpha=2, lora_b_initializer=small)
    model = qwix.apply_lora_to_model(base, provider, TOKENS, rngs=nnx.Rngs(0))
    adapters = jax.device_get(by_name(nnx.state(model, nnx.LoRAParam)))
    assert len(adapters) == 2 * (2 * 4 + 3 + 1 + 1)  # attention, an MLP, a router and the head
    for path, weight in nnx.to_flat_state(nnx.state(merged)):
        if (name := ".".join(map(str, path))) + "_lora_a" in adapters:
            weight[...] += (adapters[f"{name}_lora_a"] @ adapters[f"{name}_lora_b"]).T
    logprobs, gradients = logprobs_and_gradients(model, TOKENS, WEIGHTS)
    expected, of_merged = logprobs_and_gradients(merged, TOKENS, WEIGHTS)
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)
    assert relative_error(base.token_logprobs(TOKENS), expected) > 1e-4
    for name in (x.removesuffix("_lora_a") for x in adapters if x.endswith("_lora_a")):
        wanted = (of_merged[name] @ adapters[f"{name}_lora_a"]).T
        assert relative_error(gradients[f"{name}_lora_b"], wanted) < 1e-3, name


def test_batch_invariant_adapters_give_the_engines_bits(tmp_path):
    """The head is tied. On a CPU, XLA cannot run Qwix's own adapter for it in bfloat16."""
    config = CONFIG | {"tie_word_embeddings": True, "num_hidden_layers": 1 + IS_EXHAUSTIVE}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options, small = {"dtype": "float16", "load_format": "dummy"}, nnx.initializers.normal(0.2)
    base = load(tmp_path, batch_invariant=True, **options)
    path = ".*" if IS_EXHAUSTIVE else ".*(v_proj|embed_tokens)"
    provider = partial(qwix.LoraProvider, module_path=path, rank=3, alpha=5)
    adapted = partial(qwix.apply_lora_to_model, base, token_ids=TOKENS, rngs=nnx.Rngs(0))
    model, request = adapted(provider(lora_b_initializer=small)), LoRARequest("policy", 1)
    options |= {"enable_lora": True, "enable_lora_embedding_modules": True, "max_model_len": 16}
    options |= {"lora_target_modules": None if IS_EXHAUSTIVE else ["v_proj", "lm_head"]}
    with LLM(tmp_path, skip_tokenizer_init=True, max_num_seqs=1, **ENGINE | options) as llm:
        llm.add_lora(request, model)
        rollouts = roll_out(llm, np.ones_like(TOKENS), (1.0, 0.7), 64, request)
    tokens, keywords = rollouts[:2]
    assert rollouts.count_differences(model.token_logprobs(tokens, **keywords)) == 0
    if IS_EXHAUSTIVE:
        logprobs, gradients = logprobs_and_gradients(model, tokens, WEIGHTS, **keywords)
        assert rollouts.count_differences(logprobs) == 0
        assert all(x.any() for name, x in gradients.items() if "_lora_" in name)
    with pytest.raises(InvalidArgumentError, match="Qwix's dropout"):
        adapted(provider(dropout=0.1), skip_nnx_init=True)(TOKENS)


def test_its_adapters_are_read_with_their_scales(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": True}))
    base, small = load(tmp_path, load_format="dummy"), nnx.initializers.normal(0.2)
    rules = [
        qwix.LoraRule(module_path=path, rank=rank, alpha=3, lora_b_initializer=small)
        for path, rank in ((".*q_proj", 4), (".*", 2))
    ]
    model = qwix.apply_lora_to_model(base, qwix.LoraProvider(rules), TOKENS, rngs=nnx.Rngs(0))
    options = {"dtype": "float32", "revision": None, "hf_overrides": None, "load_format": "dummy"}
    naming = Checkpoint(tmp_path, **options).naming
    matrices = read_adapter(model, naming).on_host().matrices
    assert {x.scale for x in matrices.values()} == {0.75, 1.5}
    state = nnx.state(model, nnx.LoRAParam)
    paired = read_adapter((state, {"lora_alpha": 3}), naming).matrices
    assert {k: x.scale for k, x in paired.items()} == {k: x.scale for k, x in matrices.items()}
    merged = load(tmp_path, load_format="dummy", hf_overrides={"tie_word_embeddings": False})
    merged.lm_head.weight[...] = base.model.embed_tokens.weight[...]
    for path, layer in nnx.iter_modules(merged):
        if x := matrices.get(".".join(map(str, path))):
            layer.weight[...] += x.scale * x.b @ x.a
    expected, actual = (jax.jit(lambda m: m(TOKENS))(x) for x in (model, merged))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    changes = read_changes(from_memory(model, naming), naming)
    assert changes.wholes.keys() >= naming.shapes.keys()
