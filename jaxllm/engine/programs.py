"""Every program that an engine runs, by name and bucket. Warm-up compiles this table.

A program is bucketed by tokens or by sequences, never both: the forward pass hands the sampler
a fixed number of rows.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxllm._reporting import logger, progress_bar
from jaxllm.engine import sampler
from jaxllm.engine.batch_layout import LAST_SAMPLED, BatchLayout
from jaxllm.engine.capacity import Capacity
from jaxllm.engine.memory_plan import abstract_state
from jaxllm.engine.sampler import SamplerState, Scores
from jaxllm.layers.state import SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend

Key = tuple[str, int]  # name, and bucket or 0
Weights = list[jax.Array]

_MAX_COMPILE_THREADS = 8


class _Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # shapes
    donated: tuple[int, ...] = ()


def _gpu_compiler_options(bucket: int) -> dict[str, Any]:
    return {
        # cuBLAS needs no autotuning and is faster, except for a single row.
        "xla_gpu_enable_triton_gemm": bucket == 1,
        # It hands kernels views into other buffers, less aligned than Mosaic's 256 bytes.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # XLA assumes that it has 80% of the GPU, so beside a full cache it would recompute in vain.
        "xla_disable_hlo_passes": "rematerialization",
    }


def enable_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the user has configured JAX's cache."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxllm"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("compiled programs will not be kept between runs: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))


class Programs:
    def __init__(
        self,
        model: CausalLM,
        layout: WeightLayout,
        capacity: Capacity,
        backend: Backend,
        sharding: NamedSharding,
        show_progress: bool,
    ) -> None:
        self._model, self._layout, self._capacity = model, layout, capacity
        self._backend, self._sharding, self._show_progress = backend, sharding, show_progress
        self._specs = model.state_specs()
        self.state_shapes = abstract_state(self._specs, capacity, backend)
        self._sampler_shapes = sampler.abstract_state(capacity.max_num_seqs, model.vocab_size)
        self._table = dict(self._describe())
        self._compiled: dict[Key, jax.stages.Compiled] = {}

    def run(self, name: str, bucket: int, *arguments: Any) -> Any:
        self.compile([(name, bucket)])
        return self._compiled[name, bucket](*arguments)

    def compile(self, keys: Iterable[Key] | None = None) -> None:
        """Compiles, in parallel, those of `keys` that are not compiled yet. None means all."""
        missing = [key for key in keys or self._table if key not in self._compiled]
        if not missing:
            return
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILE_THREADS))
        bar = progress_bar(
            "Compiling", len(missing), "program", show=self._show_progress, keep=False
        )
        is_gpu = self._sharding.mesh.devices.flat[0].platform == "gpu"
        jobs = {}
        try:
            for key in missing:  # tracing holds the GIL, so only XLA's part goes to the threads
                options = _gpu_compiler_options(key[1]) if is_gpu else None
                jobs[key] = threads.submit(self.lower(key).compile, options)
            for key, job in jobs.items():
                self._compiled[key] = job.result()
                bar.update()
        finally:
            threads.shutdown(cancel_futures=True)
            bar.close()

    def lower(self, key: Key, platform: str | None = None) -> jax.stages.Lowered:
        function, arguments, donated = self._table[key]
        placed = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding), arguments
        )

        def named(*arguments: Any) -> Any:
            return function(*arguments)

        named.__name__ = f"{key[0]}_{key[1]}"  # shows in profiles
        jitted = jax.jit(named, donate_argnums=donated, out_shardings=self._sharding)
        return jitted.trace(*placed).lower(lowering_platforms=(platform,) if platform else None)

    def forget(self) -> None:
        self._compiled.clear()

    def _describe(self) -> Iterator[tuple[Key, _Program]]:
        capacity, model, weights = self._capacity, self._model, self._layout.shapes
        state, slots = self.state_shapes, self._sampler_shapes

        def ints(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.int32)

        def hidden(rows: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, model.hidden_size), model.dtype)

        def forward(num_tokens: int, decode: bool) -> _Program:
            layout = BatchLayout(capacity, self._backend, num_tokens, decode)
            arguments = (weights, state, slots.last_token, ints(layout.size))
            return _Program(partial(self._forward, layout), arguments, donated=(1,))

        for size in capacity.token_buckets:
            yield ("mixed", size), forward(size, decode=False)
            arguments = (weights, hidden(size), ints(size))
            yield ("score_prompt", size), _Program(self._score_prompt, arguments)
        for size in capacity.sequence_buckets:
            logits = jax.ShapeDtypeStruct((size, model.vocab_size), jnp.float32)
            sampling = (logits, ints(size, sampler.NUM_SETTINGS), slots)
            rows = hidden(capacity.max_num_seqs)
            yield ("decode", size), forward(size, decode=True)
            yield ("logits", size), _Program(partial(self._logits, size), (weights, rows))
            for name, stage in sampler.STAGES.items():
                yield (name, size), _Program(_with_settings(stage.apply), sampling)
            yield ("pick", size), _Program(_with_settings(sampler.pick), sampling, donated=(2,))
            yield ("score", size), _Program(sampler.score, (logits, ints(size)))

        one_slot = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), slots)
        yield ("fill_slot", 0), _Program(_fill_slot, (slots, ints(), one_slot), donated=(0,))
        yield ("allocate", 0), _Program(self._allocate, ())
        if capacity.num_snapshots:
            yield ("copy_slot", 0), _Program(self._copy_slot, (state, ints(2)), donated=(0,))

    def _forward(
        self,
        layout: BatchLayout,
        weights: Weights,
        state: StateTree,
        last_tokens: jax.Array,
        buffer: jax.Array,
    ) -> tuple[StateTree, jax.Array, jax.Array | None]:
        """Returns the state, each sequence's last hidden row, and in a mixed step every row."""
        batch = layout.unpack(buffer)
        is_unread = batch.token_ids == LAST_SAMPLED
        token_ids = jnp.where(is_unread, last_tokens[batch.token_slots], batch.token_ids)
        hidden, state = self._layout.bind(weights).forward(token_ids, state, batch)
        last = hidden if batch.decode else hidden[batch.query_starts[1:] - 1]
        last = jnp.pad(last, ((0, self._capacity.max_num_seqs - len(last)), (0, 0)))
        return state, last, None if batch.decode else hidden

    def _logits(self, size: int, weights: Weights, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = self._layout.bind(weights).logits(rows[:size])
        return logits, jnp.isfinite(logits).all(axis=-1)

    def _score_prompt(self, weights: Weights, hidden: jax.Array, targets: jax.Array) -> Scores:
        def score_row(row: tuple[jax.Array, jax.Array]) -> Scores:
            logits = self._layout.bind(weights).logits(row[0][None])
            return jax.tree.map(lambda x: x[0], sampler.score(logits, row[1][None]))

        return lax.map(score_row, (hidden, targets), batch_size=sampler.SCORE_ROWS)

    def _allocate(self) -> tuple[StateTree, SamplerState]:
        return jax.tree.map(jnp.zeros_like, (self.state_shapes, self._sampler_shapes))

    def _copy_slot(self, state: StateTree, source_and_target: jax.Array) -> StateTree:
        source, target = source_and_target

        def copy(spec: object, array: jax.Array) -> jax.Array:
            return array.at[target].set(array[source]) if isinstance(spec, SlotSpec) else array

        return jax.tree.map(copy, self._specs, state)


def _with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda logits, packed, state: function(logits, sampler.unpack_settings(packed), state)


def _fill_slot(state: SamplerState, slot: jax.Array, values: SamplerState) -> SamplerState:
    return jax.tree.map(lambda table, row: table.at[slot].set(row), state, values)
