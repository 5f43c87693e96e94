"""The program that turns a mixed step's hidden rows into one row for each chunk.

A last token needs one program in all. A mean reads every token, so it has one for each bucket.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Chunk
from jaxllm.engine.step.compiler import Key
from jaxllm.engine.step.programs import language_weights
from jaxllm.files.contents.pooling_files import Pooling
from jaxllm.models.decoder import CausalLM
from jaxllm.runtime.devices import Input, Program
from jaxllm.weights.layout import WeightLayout

_NO_ROW = 2**31 - 1


def programs(
    pooling: Pooling, model: CausalLM, layout: WeightLayout, capacity: Capacity
) -> Iterator[tuple[Key, Program]]:
    def rows(count: int) -> Input:
        return Input(jax.ShapeDtypeStruct((count, model.hidden_size), model.dtype))

    def last_tokens(weights: list[jax.Array], last_hidden: jax.Array) -> jax.Array:
        return layout.bind(weights).last_hidden_state(last_hidden)

    def sums(weights: list[jax.Array], hidden: jax.Array, token_rows: jax.Array) -> jax.Array:
        # No matmul, in which one sequence's NaN would reach the others.
        states = layout.bind(weights).last_hidden_state(hidden)
        return jax.ops.segment_sum(states, token_rows, min(len(hidden), capacity.max_num_seqs))

    inputs = {"weights": language_weights(layout, capacity)}
    if pooling.kind != "MEAN":
        own = {"last_hidden": rows(capacity.max_num_seqs)}
        yield ("pool", 0), Program(last_tokens, inputs | own)
        return
    for size in capacity.token_buckets:
        own = {"hidden": rows(size), "token_rows": Input(jax.ShapeDtypeStruct((size,), jnp.int32))}
        yield ("pool", size), Program(sums, inputs | own)


def plan(pooling: Pooling, chunks: list[Chunk], num_tokens: int) -> tuple[int, np.ndarray | None]:
    """The program's bucket, and for a mean the chunk that each token belongs to."""
    if pooling.kind != "MEAN":
        return 0, None
    owners = np.arange(len(chunks), dtype=np.int32).repeat([x.end - x.start for x in chunks])
    return num_tokens, np.pad(owners, (0, num_tokens - len(owners)), constant_values=_NO_ROW)
