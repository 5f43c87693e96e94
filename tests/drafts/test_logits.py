"""Each head, driven through the proposer's interface without an engine, against its oracle."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxllm.layers.batch import Batch, PageTable
from jaxllm.layers.proposer import RESIDUALS_TAP, Cursor, Step
from jaxllm.layers.state import PageSpec
from jaxllm.models.inspect import name_of
from pallas_kernels.backend import Backend
from tests.drafts.common import assert_logits_match, build, by_token_id, target_fields
from tests.support.drafts import HEADS, make_head
from tests.support.helpers import random_prompts

BACKEND = Backend()
# The first passes every window, and its drafts cross into a new page.
PROMPTS = [x["prompt_token_ids"] for x in random_prompts(47, 6)]
PAGES = np.array([[3, 1, 6, 4], [2, 5, 0, 0], [0, 0, 0, 0]])  # the last sequence is padding


def with_weights(module, tensors):
    graph, state = nnx.split(module)
    flat = nnx.to_flat_state(state)
    shapes = {name_of(path): x.get_value().shape for path, x in flat}
    assert shapes == {name: tuple(x.shape) for name, x in tensors.items()}
    values = [tensors[name_of(path)].numpy().astype(x.get_value().dtype) for path, x in flat]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), values))


def make_batch(windows, spans, shift=0):
    """`spans` has each prompt's positions."""
    counts, positions = [*map(len, spans), 0], np.concatenate([*spans, [0]])
    owners = np.repeat([0, 1, 2], [*counts[:2], 1])
    tokens = [PROMPTS[owner][position] for owner in (0, 1) for position in spans[owner]]
    shifted = np.maximum(positions + shift, 0)
    pages = np.where(positions + shift < 0, 0, PAGES[owners, shifted // BACKEND.page_size])
    slots = np.array([1, 2, 0])
    arrays = [[*tokens, 0], shifted, shifted, slots[owners], np.cumsum([0, *counts])]
    arrays += [[*(span[-1] + 1 + shift for span in spans), 0], slots]
    tables = dict.fromkeys(windows, PageTable(jnp.asarray(PAGES), jnp.asarray(pages)))
    return Batch(*map(jnp.asarray, arrays), tables, 1 if max(counts) == 1 else None, BACKEND)


def prefill_and_propose(target, head):
    specs = target.state_specs(), head.state_spec()
    windows = {x.window for x in jax.tree.leaves(specs) if isinstance(x, PageSpec)}
    shapes = jax.tree.map(
        lambda x: x.array(7, BACKEND) if isinstance(x, PageSpec) else x.array(3), specs
    )
    state, own = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), shapes)
    spans, residuals, scores = [range(len(prompt) - 1) for prompt in PROMPTS], [], []
    batch = make_batch(windows, spans)
    embedded = target.model.embed(batch.token_ids)
    tapped = replace(batch, taps={RESIDUALS_TAP: residuals})
    _, state = target.model.run_layers(embedded, state, tapped)
    features = head.features(target, residuals)
    assert features.shape[1] == head.feature_size
    step = Step(batch, features, make_batch(windows, spans, -1), jnp.roll(features, 1, axis=0))
    own = head.follow(target, own, step)

    def choose(logits, index, ids=None):
        assert index == len(scores)
        scores.append((logits, ids))
        return logits.argmax(-1)  # with `ids` this is no likely token, and any will do

    last = make_batch(windows, [[len(prompt) - 1] for prompt in PROMPTS])
    limits = jnp.count_nonzero(PAGES, axis=1) * BACKEND.page_size
    cursor = Cursor(last, features[batch.query_starts[1:] - 1], limits, state, choose)
    return head.propose(target, own, cursor)[0], scores


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_logits_match_the_oracle(name):
    oracle = make_head(name)
    stored, tensors = oracle.tensors(), oracle.target.state_dict()
    target, head = build(oracle.method, target_fields(oracle), oracle.draft_fields, stored)
    tensors = {k: x for k, x in tensors.items() if k not in target.tied_weights()}
    own = {plain: x for name, x in stored.items() if (plain := head.plain_name(name))}
    drafts, scores = jax.jit(prefill_and_propose)(
        with_weights(target, tensors), with_weights(head, own)
    )
    logits = np.stack([by_token_id(*pair) for pair in scores], axis=1)
    for row, prompt in enumerate(PROMPTS):
        assert_logits_match(oracle, prompt, drafts[row].tolist(), logits[row])
