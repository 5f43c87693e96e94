"""The programs that an engine runs, by name and bucket. Warm-up compiles this table.

A program is bucketed by tokens or by sequences, never both: a mixed step hands on a fixed number
of rows, of which the programs after it take their share. A program's key on disk is a digest of all
that its function holds, so each function is given only what it uses.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxllm.engine.planning.cache import abstract_state
from jaxllm.engine.sampling import logprobs, stages
from jaxllm.engine.sampling.settings import DRAWS, NUM_SETTINGS, SamplerState
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.media import BLOCK_ROWS
from jaxllm.engine.step import passes
from jaxllm.engine.step.arrays import DeviceState, StepBuffers, StepOutputs
from jaxllm.engine.step.compiler import Key
from jaxllm.engine.step.inputs import BatchLayout, StepInput, step_inputs
from jaxllm.engine.step.media_batch import media_inputs
from jaxllm.layers.state import SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import tap_shape
from jaxllm.runtime.devices import Input, Program
from jaxllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend

Table = Iterator[tuple[Key, Program]]


class Programs:
    def __init__(
        self,
        model: CausalLM,
        layout: WeightLayout,
        capacity: Capacity,
        backend: Backend,
        taps: Collection[str] = (),
        max_logprobs: int = 20,
        route: jax.ShapeDtypeStruct | None = None,
        adapters: AdapterLayout | None = None,
    ) -> None:
        """With one token's `route`, every step also gives the experts that it chose."""
        self._route, self._adapters = route, adapters
        self._model, self._layout, self._capacity, self._taps = model, layout, capacity, taps
        self._backend, self.batch_layouts = backend, dict[Key, BatchLayout]()
        self.top_widths = logprobs.top_widths(max_logprobs, model.vocab_size)
        self.state_specs = model.state_specs()
        self.state_shapes = shapes = DeviceState(
            abstract_state(self.state_specs, capacity, backend),
            _ints(*capacity.page_tables_shape),
            stages.abstract_state(capacity.max_num_seqs, model.vocab_size),
        )
        if media := capacity.media:
            size = 1 + media.num_blocks, BLOCK_ROWS, model.hidden_size
            shapes.media = jax.ShapeDtypeStruct(size, model.dtype)
        self._weights = language_weights(layout, capacity)
        self._layers = Input(shapes.layers, is_sharded=True, is_donated=True)
        self._allocators: dict[tuple[jax.ShapeDtypeStruct, bool], int] = {}
        # For each array of the state, the number of the program that allocates it.
        replicated = shapes.page_tables, shapes.sampler, shapes.media
        self.allocation = DeviceState(
            jax.tree.map(partial(self._allocator, True), shapes.layers),
            *jax.tree.map(partial(self._allocator, False), replicated),
        )
        tokens = {size: dict(self._token_programs(size)) for size in capacity.token_buckets}
        sequences = {x: dict(self._sequence_programs(x)) for x in capacity.sequence_buckets}
        self.table = dict(self._state_programs())
        for programs in (*tokens.values(), *sequences.values()):
            self.table |= programs
        # For each bucket, all that its steps may run. An engine may have no "pool" of that size.
        self.by_tokens = {size: [*keys, ("pool", size)] for size, keys in tokens.items()}
        self.by_sequences = {size: list(keys) for size, keys in sequences.items()}

    def _allocator(self, is_sharded: bool, shape: jax.ShapeDtypeStruct) -> int:
        return self._allocators.setdefault((shape, is_sharded), len(self._allocators))

    def _state_programs(self) -> Table:
        tables, sampler = self.state_shapes.page_tables, self.state_shapes.sampler
        # One for each array: a program that runs out of memory would keep what it had got.
        for (shape, is_sharded), number in self._allocators.items():
            yield ("allocate", number), Program(partial(_zeros, shape), {}, is_sharded)
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), sampler)
        inputs = _donated(sampler=sampler) | _read(slot=_ints(), values=row)
        yield ("fill_slot", 0), Program(_fill_slot, inputs)
        rows = _ints(tables.shape[0], tables.shape[2])
        inputs = _donated(page_tables=tables) | _read(slot=_ints(), rows=rows)
        yield ("fill_tables", 0), Program(_fill_tables, inputs)
        if self._capacity.num_snapshots:
            inputs = {"layers": self._layers} | _read(source_and_target=_ints(2))
            copy = partial(_copy_slot, self.state_specs)
            yield ("copy_slot", 0), Program(copy, inputs, sharded_outputs=True)

    def _token_programs(self, size: int) -> Table:
        num_seqs = min(size, self._capacity.max_num_seqs)
        yield self._forward_program(("mixed", size), self._step_inputs(size, num_seqs, 0), None)
        inputs = {"weights": self._weights} | _read(hidden=self._hidden(size), first_row=_ints())
        head = partial(passes.prompt_logits, self._layout)
        yield ("prompt_logits", size), self._head_program(head, inputs, size)
        yield from self._logprob_programs(min(size, logprobs.PROMPT_ROWS))

    def _logprob_programs(self, size: int) -> Table:
        """These serve sampled tokens and prompts alike."""
        logits, own = _floats(size, self._model.vocab_size), _floats(size, 3)
        inputs = _read(logits=logits, token_ids=_ints(size, 1)) | _donated(own=own)
        yield ("logprobs", size), self._sampling(logprobs.own, inputs)
        for width in self.top_widths:
            top, inputs = partial(logprobs.top, width), _read(logits=logits, own=own)
            yield (f"top_{width}_logprobs", size), self._sampling(top, inputs)

    def _sequence_programs(self, size: int) -> Table:
        own, inputs = self._buffers(size), self._step_inputs(size, size, size)
        results = self._results(own) | {"taps": own.taps}
        yield self._forward_program(("decode", size), inputs, 1, **results)
        yield ("logits", size), self._logits_program(size)
        yield from self._row_programs(size)
        for name in DRAWS:
            choose = partial(_choose_tokens, name)
            yield (name, size), self._sampling(choose, self._draw_inputs(size))

    def _row_programs(self, size: int) -> Table:
        """The programs that take rows of logits, whichever tokens those belong to."""
        buffers = self._buffers(size)
        logits, own = buffers.logits, buffers.own_logprobs[0]
        yield ("buffers", size), Program(partial(_zeros, buffers), {})
        for name, stage in stages.STAGES.items():
            yield (name, size), self._sampling(partial(_run_stage, stage), self._stage_inputs(size))
        allowed = _ints(size, stages.mask_width(self._model.vocab_size))
        yield ("mask", size), Program(stages.mask, _read(logits=logits, allowed=allowed))
        yield from self._logprob_programs(size)
        inputs = _read(logits=logits, own=own, listed_ids=_ints(size, MAX_LOGPROB_TOKEN_IDS))
        yield ("listed_logprobs", size), self._sampling(logprobs.listed, inputs)

    def _sampling(
        self, function: Callable[..., Any], inputs: dict[str, Input], sharded_outputs: Any = False
    ) -> Program:
        function = partial(function, invariant=self._backend.invariant)
        return Program(function, inputs, sharded_outputs)

    def _buffers(self, size: int) -> StepBuffers:
        model, token_ids, own = self._model, _ints(size, 1), _floats(size, 3)
        taps = {x: shape for x in self._taps if (shape := tap_shape(model, x, size)) is not None}
        logits, settings = _floats(size, model.vocab_size), _ints(size, NUM_SETTINGS)
        routes = [] if (x := self._route) is None else [x.update(shape=(size, *x.shape))] * 2
        return StepBuffers(logits, settings, taps, [token_ids, token_ids], [own, own], routes)

    def _results(self, own: StepBuffers) -> dict[str, Any]:
        """What a step that ends in logits writes over."""
        routes = {"routes": own.spare_routes[0]} if own.spare_routes else {}
        return {"logits": own.logits, "settings": own.settings} | routes

    def _stage_inputs(self, size: int) -> dict[str, Input]:
        logits, sampler = _floats(size, self._model.vocab_size), self.state_shapes.sampler
        return _read(logits=logits, settings=_ints(size, NUM_SETTINGS), sampler=sampler)

    def _draw_inputs(self, size: int) -> dict[str, Input]:
        inputs = self._stage_inputs(size)
        results = _donated(sampler=self.state_shapes.sampler, token_ids=_ints(size, 1))
        return inputs | {"raw_logits": inputs["logits"]} | results

    def _logits_program(self, size: int) -> Program:
        rows = self._hidden(self._capacity.max_num_seqs)
        inputs = {"weights": self._weights} | _read(last_hidden=rows)
        return self._head_program(partial(passes.logits, self._layout, size), inputs, size)

    def _head_program(
        self, function: Callable[..., Any], inputs: dict[str, Input], num_ids: int
    ) -> Program:
        if not (self._adapters and self._adapters.limits.has_embeddings):
            return Program(function, inputs)
        return self._adapted(Program(function, inputs | _read(adapter_ids=_ints(num_ids))))

    def _adapted(self, program: Program) -> Program:
        if not self._adapters:
            return program
        return program._replace(
            function=partial(program.function, adapters=self._adapters),
            inputs={**program.inputs, "stacks": Input(self._adapters.shapes, is_sharded=True)},
        )

    def _step_inputs(self, num_tokens: int, num_seqs: int, num_rows: int) -> dict[str, StepInput]:
        """`num_rows` of logits, or 0 for a mixed step."""
        inputs = step_inputs(self._capacity, num_tokens, num_seqs, num_rows)
        if media := self._capacity.media:
            inputs |= media_inputs(media, num_tokens, is_mixed=not num_rows)
        return inputs

    def _forward_program(
        self, key: Key, declared: dict[str, StepInput], width: int | None, **buffers: Any
    ) -> tuple[Key, Program]:
        layout = BatchLayout(self._capacity, self._backend, declared, width)
        self.batch_layouts[key], inputs = layout, self._pass_inputs(layout) | _donated(**buffers)
        sharded = StepOutputs(*(name == "layers" for name in StepOutputs._fields))
        function = self._forward_function(layout)
        if self._route is not None:
            function = partial(function, route_dtype=self._route.dtype.name)
        return key, self._adapted(Program(function, inputs, sharded))

    def _forward_function(self, layout: BatchLayout) -> Callable[..., StepOutputs]:
        return partial(passes.forward, self._layout, layout, self._capacity.max_num_seqs)

    def _pass_inputs(self, layout: BatchLayout) -> dict[str, Input]:
        shapes, inputs = self.state_shapes, {"weights": self._weights, "layers": self._layers}
        inputs |= _donated(page_tables=shapes.page_tables)
        inputs |= _read(media=shapes.media) if layout.has("media_rows") else {}
        return inputs | _read(last_tokens=shapes.sampler.last_token, packed=_ints(layout.size))

    def _hidden(self, num_rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((num_rows, self._model.hidden_size), self._model.dtype)


def language_weights(layout: WeightLayout, capacity: Capacity) -> Input:
    """The language model's arrays, which any towers' follow in the same list."""
    return layout.as_input() if capacity.media else Input(layout.shapes, is_sharded=True)


def without_generation(table: dict[Key, Program]) -> dict[Key, Program]:
    """For an engine that only embeds. Its steps still end in a greedy token, which is dropped."""
    unused = {"decode", "prompt_logits", "mask", "random", "nucleus", *stages.STAGES}
    return {key: x for key, x in table.items() if key[0] not in unused and "logprobs" not in key[0]}


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _read(**shapes: Any) -> dict[str, Input]:
    return {name: Input(x) for name, x in shapes.items()}


def _donated(**shapes: Any) -> dict[str, Input]:
    return {name: Input(x, is_donated=True) for name, x in shapes.items()}


def _run_stage(
    stage: Callable[..., Array],
    logits: Array,
    settings: Array,
    sampler: SamplerState,
    invariant: bool,
) -> Array:
    return stage(logits, stages.unpack_settings(settings), sampler, invariant)


def _choose_tokens(
    kind: str,
    logits: Array,
    settings: Array,
    sampler: SamplerState,
    raw_logits: Array,
    invariant: bool,
    **_: Any,
) -> tuple[SamplerState, Array]:
    unpacked = stages.unpack_settings(settings)
    tokens, sampler = stages.choose_tokens(logits, unpacked, sampler, raw_logits, kind, invariant)
    return sampler, tokens[:, None]


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, shapes)


def _copy_slot(specs: StateTree, layers: StateTree, source_and_target: Array) -> StateTree:
    source, target = source_and_target

    def copy(spec: object, array: Array) -> Array:
        return array.at[target].set(array[source]) if isinstance(spec, SlotSpec) else array

    return jax.tree.map(copy, specs, layers)


def _fill_tables(page_tables: Array, slot: Array, rows: Array) -> Array:
    return page_tables.at[:, slot].set(rows)


def _fill_slot(sampler: SamplerState, slot: Array, values: SamplerState) -> SamplerState:
    return jax.tree.map(lambda table, row: table.at[slot].set(row), sampler, values)
