"""Every program that an engine runs, by name and bucket. Warm-up compiles this table.

A program is bucketed by tokens or by sequences, never both: a mixed step hands on a fixed number
of rows, of which the programs after it take their share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.engine.planning.cache import abstract_state
from jaxllm.engine.sampling import stages
from jaxllm.engine.sampling.stages import SamplerState, Scores
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.step.compiler import Key
from jaxllm.engine.step.inputs import BatchLayout
from jaxllm.layers.state import SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers
from jaxllm.runtime.devices import Program
from jaxllm.sleep.parking import Parking
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend

Weights = list[jax.Array]


@jax.tree_util.register_dataclass
@dataclass
class StepBuffers:
    """What one bucket's steps write their results over, in place of allocating.

    XLA runs a step as a CUDA graph, and patches every kernel whose buffers have moved. Results
    that outlive a step could move the next step's temporaries, which all of its kernels use.
    """

    logits: Any
    settings: Any
    routes: Any  # [expert layer, token, choice] of the last decode step; None without experts
    token_ids: list[Any]  # two: the host reads one while the next step writes the other


class Programs:
    def __init__(
        self, model: CausalLM, layout: WeightLayout, capacity: Capacity, backend: Backend
    ) -> None:
        self._model, self._layout, self._capacity = model, layout, capacity
        self._specs = model.state_specs()
        self.state_shapes = abstract_state(self._specs, capacity, backend)
        self._sampler_shapes = stages.abstract_state(capacity.max_num_seqs, model.vocab_size)
        buckets = {"decode": capacity.sequence_buckets, "mixed": capacity.token_buckets}
        self.batch_layouts = {
            (kind, size): BatchLayout(capacity, backend, size, decode=kind == "decode")
            for kind, sizes in buckets.items()
            for size in sizes
        }
        self._tables_shape = jax.ShapeDtypeStruct(capacity.page_tables_shape, jnp.int32)
        self._allocators: dict[tuple[jax.ShapeDtypeStruct, bool], int] = {}
        self.allocation = (
            jax.tree.map(partial(self._allocator, True), self.state_shapes),
            *jax.tree.map(
                partial(self._allocator, False), (self._tables_shape, self._sampler_shapes)
            ),
        )
        self.parking = Parking(self._specs, self.state_shapes, capacity)
        self.table = dict(self._describe()) | dict(self.parking.programs())

    def _allocator(self, is_stacked: bool, shape: jax.ShapeDtypeStruct) -> int:
        return self._allocators.setdefault((shape, is_stacked), len(self._allocators))

    def _describe(self) -> Iterator[tuple[Key, Program]]:
        capacity, model, weights = self._capacity, self._model, self._layout.shapes
        state, slots = self.state_shapes, self._sampler_shapes

        def ints(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.int32)

        def hidden(rows: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, model.hidden_size), model.dtype)

        def step_arguments(key: Key) -> tuple[Any, ...]:
            return weights, state, tables, slots.last_token, ints(self.batch_layouts[key].size)

        tables, experts = self._tables_shape, [*expert_layers(model).values()]

        for size in capacity.token_buckets:
            key, scored = ("mixed", size), (weights, hidden(size), ints(size))
            mixed = partial(self._mixed, self.batch_layouts[key])
            yield (
                key,
                Program(mixed, step_arguments(key), (1, 2), (0, 1), (True, False, False, False)),
            )
            yield ("score_prompt", size), Program(self._score_prompt, scored, stacked=(0,))
        for size in capacity.sequence_buckets:
            key = ("decode", size)
            tokens = ints(size)
            logits = jax.ShapeDtypeStruct((size, model.vocab_size), jnp.float32)
            settings, rows = ints(size, stages.NUM_SETTINGS), hidden(capacity.max_num_seqs)
            routes = ints(len(experts), size, experts[0].config.num_choices) if experts else None
            buffers = StepBuffers(logits, settings, routes, [tokens, tokens])
            yield ("buffers", size), Program(partial(_zeros, buffers), ())
            decode = partial(self._decode, self.batch_layouts[key])
            results = logits, settings, routes
            arguments = (*step_arguments(key), results)
            yield key, Program(decode, arguments, (1, 2, 5), (0, 1), (True, False, False))
            yield (
                ("logits", size),
                Program(partial(self._logits, size), (weights, rows), stacked=(0,)),
            )
            sampling = (logits, settings, slots)
            for name, stage in stages.STAGES.items():
                yield (name, size), Program(_with_settings(stage), sampling)
            allowed = ints(size, stages.mask_width(model.vocab_size))
            yield ("mask", size), Program(stages.mask, (logits, allowed))
            for name in ("pick", "draw"):
                pick = partial(_pick, name == "draw")
                yield (name, size), Program(pick, (*sampling, logits, tokens), (2, 4))
            yield ("score", size), Program(stages.score, (logits, tokens))

        one_slot = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), slots)
        yield ("fill_slot", 0), Program(_fill_slot, (slots, ints(), one_slot), (0,))
        # One for each array: a program that runs out of memory would keep what it had got.
        for (shape, is_stacked), number in self._allocators.items():
            yield ("allocate", number), Program(partial(_zeros, shape), (), stacks=is_stacked)
        rows = ints(tables.shape[0], tables.shape[2])
        yield ("fill_tables", 0), Program(_fill_tables, (tables, ints(), rows), (0,))
        if capacity.num_snapshots:
            yield ("copy_slot", 0), Program(self._copy_slot, (state, ints(2)), (0,), (0,), True)

    def _decode(
        self,
        layout: BatchLayout,
        weights: Weights,
        state: StateTree,
        tables: jax.Array,
        last_tokens: jax.Array,
        buffer: jax.Array,
        _donated: Any,
    ) -> tuple[StateTree, jax.Array, Any]:
        """Goes on to the logits, and carries the sampler's settings, to spare the host calls."""
        model = self._layout.bind(weights)
        batch, tables, settings = layout.unpack(buffer, tables, last_tokens, model.num_shards)
        hidden, state = model.model(batch.token_ids, state, batch)
        routes = jnp.stack(batch.routes) if batch.routes else None
        return state, tables, (model.logits(hidden), settings, routes)

    def _mixed(
        self,
        layout: BatchLayout,
        weights: Weights,
        state: StateTree,
        tables: jax.Array,
        last_tokens: jax.Array,
        buffer: jax.Array,
    ) -> tuple[StateTree, jax.Array, jax.Array, jax.Array]:
        """Returns the state, the page tables, each sequence's last hidden row, and every row."""
        batch, tables, _ = layout.unpack(buffer, tables, last_tokens, self._model.num_shards)
        hidden, state = self._layout.bind(weights).model(batch.token_ids, state, batch)
        last = hidden[batch.query_starts[1:] - 1]
        last = jnp.pad(last, ((0, self._capacity.max_num_seqs - len(last)), (0, 0)))
        return state, tables, last, hidden

    def _logits(self, size: int, weights: Weights, rows: jax.Array) -> jax.Array:
        return self._layout.bind(weights).logits(rows[:size])

    def _score_prompt(self, weights: Weights, hidden: jax.Array, targets: jax.Array) -> Scores:
        def score_rows(rows: list[jax.Array]) -> Scores:
            return stages.score(self._layout.bind(weights).logits(rows[0]), rows[1])

        def in_batches(x: jax.Array) -> jax.Array:
            size = min(len(x), stages.SCORE_ROWS)
            padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, size, *x.shape[1:])

        scores = lax.map(score_rows, [in_batches(hidden), in_batches(targets)])
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(targets)], scores)

    def _copy_slot(self, state: StateTree, source_and_target: jax.Array) -> StateTree:
        source, target = source_and_target

        def copy(spec: object, array: jax.Array) -> jax.Array:
            return array.at[target].set(array[source]) if isinstance(spec, SlotSpec) else array

        return jax.tree.map(copy, self._specs, state)


def _with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda logits, packed, state: function(logits, stages.unpack_settings(packed), state)


def _pick(
    draws: bool,
    logits: jax.Array,
    packed: jax.Array,
    state: SamplerState,
    raw: jax.Array,
    _donated: jax.Array,
) -> tuple[SamplerState, jax.Array]:
    # In the order of the donated arguments, which is how JAX pairs arrays of one shape.
    tokens, state = stages.pick(logits, stages.unpack_settings(packed), state, raw, draws)
    return state, tokens


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, shapes)


def _fill_tables(tables: jax.Array, slot: jax.Array, rows: jax.Array) -> jax.Array:
    return tables.at[:, slot].set(rows)


def _fill_slot(state: SamplerState, slot: jax.Array, values: SamplerState) -> SamplerState:
    return jax.tree.map(lambda table, row: table.at[slot].set(row), state, values)
