"""How a step's inputs are declared, and how its outputs reach requests."""

from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllm import SamplingParams
from jaxllm.engine.core import Engine
from jaxllm.engine.requests.factory import CompletionFactory
from jaxllm.engine.requests.request import Request
from jaxllm.engine.sampling.settings import NO_TOKEN, NOT_FINITE, Logprobs, Lookups
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Chunk, Scheduler
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from jaxllm.engine.step import inputs
from jaxllm.engine.step.runner import StepResult
from jaxllm.layers.batch import Batch
from jaxllm.layers.experts import EXPERTS_TAP
from pallas_kernels.backend import Backend
from pallas_kernels.window import NO_WINDOW
from tests.support.engine import assert_all_free, handle_of, wait_until_idle
from tests.support.families import make_variant
from tests.support.helpers import generate, greedy, random_prompts, small_engine

CAPACITY = Capacity(64, 4, 16, 4, {NO_WINDOW: 40}, num_drafts=2)
EOS = 99


def test_a_new_input_needs_only_an_entry_and_a_field(monkeypatch):
    @dataclass(frozen=True)
    class WiderBatch(Batch):
        doubled: jax.Array = field(default=None)

    entry = {"doubled": inputs.StepInput((8,), lambda batch: 2 * batch.positions)}
    monkeypatch.setattr(inputs, "Batch", WiderBatch)

    prompt, tables = SharedPrompt(range(10, 16)), np.zeros(CAPACITY.page_tables_shape, np.int32)
    tables[0, 1:3, :2] = [[7, 8], [5, 6]]
    chunks = [
        Chunk(Sequence(prompt, 20, slot=2), 2, 6),
        Chunk(Sequence(prompt, 20, slot=1), 6, 7),  # its token is still on the device
    ]
    layout = inputs.BatchLayout(
        CAPACITY, Backend(), inputs.step_inputs(CAPACITY, 8, 4, 0) | entry, None
    )
    packed = jnp.asarray(layout.pack(inputs.HostBatch(chunks, tables, None)))
    batch, _, _ = layout.unpack(packed, jnp.zeros_like(tables), jnp.arange(40, 45))
    assert batch.doubled.tolist() == [4, 6, 8, 10, 12, 0, 0, 0]
    assert batch.token_ids.tolist() == [12, 13, 14, 15, 41, 0, 0, 0]
    assert batch.positions.tolist() == batch.rope_positions.tolist() == [2, 3, 4, 5, 6, 0, 0, 0]
    assert batch.query_starts.tolist() == [0, 4, 5, 5, 5]
    assert batch.kv_lens.tolist() == [6, 7, 0, 0]
    assert batch.page_tables[NO_WINDOW].by_token.tolist() == [5, 5, 6, 6, 8, 0, 0, 0]


def run_scripts(scripts, **params):
    """Each request's script has the tokens of each step. A token's log-probability is minus it."""

    def launch(plan, _tables, completions, _read_previous):
        rows = [scripts[completions[chunk.sequence].request.id].pop(0) for chunk in plan.chunks]
        tokens = np.array([row + [NO_TOKEN] * (plan.width - len(row)) for row in rows])
        own = np.stack([-tokens.ravel(), 1 + 0 * tokens.ravel(), 0 * tokens.ravel()], axis=1)
        return StepResult(tokens.reshape(-1, 1), Logprobs(own.astype(np.float32)), None)

    engine = Engine(
        mock.Mock(),
        mock.Mock(launch=launch),
        mock.Mock(),
        partial(Scheduler, CAPACITY, True, draft_policy=mock.Mock(num_drafts=lambda *_: 2)),
        CompletionFactory(None, frozenset([EOS]), CAPACITY.max_model_len, 0),
        np.dtype("float32"),
    )
    settings, engine.is_sleeping = SamplingParams(logprobs=0, **params), False
    request = Request(0, None, [1, 2], settings, Lookups(settings), streams=True)
    engine.add([replace(request, id=id_) for id_ in range(len(scripts))])
    deltas = [[] for _ in scripts]
    while engine.has_work:
        engine.step()
        engine.complete_step()
        for delta in engine.take_deltas():
            output = delta.output
            own = [(id_, entry.logprob) for id_, entry in delta.logprobs.own_entries()]
            assert own == [(id_, -id_) for id_ in output.token_ids]
            deltas[delta.request_id].append((output.token_ids, output.finish_reason))
    assert_all_free(engine.scheduler)
    assert engine.stats.generated_tokens == sum(len(x) for own in deltas for x, _ in own)
    return deltas


def test_a_step_gives_each_sequence_its_own_number_of_tokens_up_to_a_stop():
    scripts = [
        [[10], [11, 12], [13, 14, 15]],
        [[20], [21, EOS, 22]],
        [[30], [31, 32], [], [NOT_FINITE]],
        [[40], [7, 42]],
    ]
    assert run_scripts(scripts, max_tokens=6, stop_token_ids=[7]) == [
        [([10], None), ([11, 12], None), ([13, 14, 15], "length")],
        [([20], None), ([21, EOS], "stop")],
        [([30], None), ([31, 32], None), ([], "error")],
        [([40], None), ([7], "stop")],
    ]


@pytest.mark.parametrize("taps", [(), (EXPERTS_TAP,)], ids=["unasked", "asked"])
def test_layers_report_only_what_they_are_asked_for(taps, tmp_path):
    reference = make_variant("qwen3_moe")
    reference.save_pretrained(tmp_path)
    with small_engine(tmp_path, _taps=taps) as llm:
        [output] = generate(llm, random_prompts(9), greedy(3, logprobs=None))
        wait_until_idle(llm)
        reported = handle_of(llm).read_taps().result()
    assert set(reported) == set(taps)
    if taps:
        read = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
        by_layer = reference.model(read, output_router_logits=True).router_logits
        expected = [sorted(logits[-1].topk(2).indices.tolist()) for logits in by_layer]
        assert np.sort(reported[EXPERTS_TAP][:, 0]).tolist() == expected
