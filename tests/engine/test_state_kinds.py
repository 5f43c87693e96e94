"""A family that the engine has never seen, with global, windowed and recurrent layers."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxllm
from jaxllm import models
from jaxllm.layers.attention import Attention
from jaxllm.layers.linear import Linear
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.state import SlotSpec
from jaxllm.models.decoder import CausalLM, Decoder, DecoderLayer
from jaxllm.models.hf_config import readers
from pallas_kernels.window import Window
from tests.support.engine import (
    assert_nothing_held,
    cache_arrays,
    capacity_of,
    poison_state,
    stats_of,
)
from tests.support.helpers import assert_matches, generate, greedy, random_prompts, small_engine

HIDDEN = 32


class RunningMean(nnx.Module):
    """The mean of all inputs so far. Its state is a nested tree, as real recurrent layers' is."""

    def __init__(self, dtype):
        self.out_proj = Linear(HIDDEN, HIDDEN, dtype)

    def state_spec(self):
        return {"total": SlotSpec((HIDDEN,), jnp.float32), "nested": (SlotSpec((1,), jnp.float32),)}

    def __call__(self, x, state, batch):
        if isinstance(batch, Sequences):
            counts = jnp.arange(1, x.shape[-2] + 1)[:, None]
            return self.out_proj(4 * x.cumsum(-2) / counts), None

        def add_token(state, token):
            row, slot, position = token
            total = jnp.where(position == 0, 0, state["total"][slot]) + row
            count = jnp.where(position == 0, 0, state["nested"][0][slot]) + 1
            nested = (state["nested"][0].at[slot].set(count),)
            return {"total": state["total"].at[slot].set(total), "nested": nested}, total / count

        state, means = jax.lax.scan(add_token, state, (x, batch.token_slots, batch.positions))
        return self.out_proj(4 * means), state


def build(config, dtype):
    attention, norm = readers.read_attention(config), readers.read_norm(config)
    windowed = replace(attention, window=Window(20))
    layers = [
        DecoderLayer(config, norm, dtype, mixer=mixer, mlp=readers.read_mlp(config, dtype))
        for mixer in (RunningMean(dtype), Attention(windowed, dtype), Attention(attention, dtype))
    ]
    return CausalLM(config, Decoder(config, layers, norm, dtype))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_attention_heads": 2}
    config = {"model_type": "toy", "vocab_size": 300, "max_position_embeddings": 512, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "FAMILIES", [models.Family(build, ("toy",), ("Toy",))])
        yield folder


@pytest.fixture(scope="module")
def oracle(folder):
    model = jaxllm.load_model(folder, dtype="float32", load_format="dummy", use_tqdm_on_load=False)
    call = jax.jit(lambda model, token_ids: jax.nn.log_softmax(model(token_ids)))
    return lambda ids: np.asarray(call(model, np.pad(ids, (0, 200 - len(ids)))))[: len(ids)]


def test_chunks_snapshots_and_sleep(folder, oracle):
    with small_engine(folder, load_format="dummy", max_num_batched_tokens=13) as llm:
        for level in (1, 2):
            poison_state(llm)
            first = generate(llm, random_prompts(70, 1, 16, 17, 33), greedy(20))
            turn = first[0].prompt_token_ids + first[0].outputs[0].token_ids
            prompts = [{"prompt_token_ids": ids} for ids in ([*turn, 5], turn[:60], turn[:40])]
            second = generate(llm, prompts)
            assert [output.num_cached_tokens for output in second] == [80, 48, 0]
            assert_matches(first + second, oracle)
            assert_nothing_held(llm)
            llm.sleep(level)
            llm.wake_up()
        assert_matches(generate(llm, prompts), oracle)


@pytest.mark.slow
def test_preemption(folder, oracle):
    with small_engine(
        folder, load_format="dummy", kv_cache_memory_bytes=70_000, max_model_len=100
    ) as llm:
        poison_state(llm)
        assert_matches(generate(llm, random_prompts(14, 9, 12, 30), greedy(60)), oracle)
        assert stats_of(llm).num_preemptions > 0


def test_the_default_number_of_sequences_shrinks_to_fit_their_slots(folder, monkeypatch):
    monkeypatch.setattr(RunningMean, "state_spec", lambda _: SlotSpec((2**18,), jnp.float32))
    budget = 20 * 2**20
    with small_engine(
        folder, load_format="dummy", kv_cache_memory_bytes=budget, max_num_seqs=None
    ) as llm:
        capacity = capacity_of(llm)
        assert (capacity.max_num_seqs, capacity.num_snapshots) == (6, 3)
        assert 0.99 * budget < sum(x.nbytes for x in cache_arrays(llm)) <= budget
