"""Replaces a proposer's drafts, and reads its weights."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.files.tensors import ALL_ROWS
from tests.support.engine.cache import scheduler_of
from tests.support.engine.parts import _parts_of


@contextmanager
def scripted_drafts(llm, script):
    """`script(prompt, sample_index, output_ids, num_unread)` replaces each sequence's drafts.

    They are to follow the output, and then as many tokens as the host has yet to read.
    """
    parts = _parts_of(llm)
    run, engine = parts.compiler.run, parts.engine

    def run_with_script(name, *bucket, **inputs):
        if name != "draft":
            return run(name, *bucket, **inputs)
        (*layers, ledger), tables, drafts, packed = run(name, *bucket, **inputs)
        drafts, tokens = np.array(drafts), np.array(ledger.tokens)
        by_device = tokens.reshape(parts.compiler.devices.count, -1, tokens.shape[1])
        for chunk, row in zip(engine.latest_plan.chunks, drafts, strict=False):
            if chunk.num_drafts:
                sequence, counts = chunk.sequence, np.asarray(ledger.counts)
                length = chunk.start + 1 - chunk.is_provisional * counts[sequence.slot, 1]
                row[:] = by_device[:, sequence.slot, 1:] = script(
                    list(sequence.prompt.token_ids),
                    engine._completions[sequence].sampler_inputs.index,
                    sequence.output_ids,
                    length - sequence.length,
                )
        tokens = jnp.copy(jax.device_put(tokens, ledger.tokens.sharding))
        return [*layers, ledger._replace(tokens=tokens)], tables, drafts, packed

    with mock.patch.object(parts.compiler, "run", run_with_script):
        yield


def without_drafts(llm):
    """A context in which the governor allows none."""
    return mock.patch.object(scheduler_of(llm).draft_policy, "num_drafts", return_value=0)


def has_draft(llm):
    return _parts_of(llm).weights.has_draft


def draft_tensors(llm):
    """By name, or none if it lacks any. For an idle engine, or for `on_replica`."""
    weights = _parts_of(llm).weights
    own = (x for x in weights.logical_tensors() if weights.loader.naming.is_draft(x.name))
    return {x.name: np.asarray(x.read(ALL_ROWS)) for x in own}
