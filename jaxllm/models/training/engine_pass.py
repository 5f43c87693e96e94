"""The engine's own arithmetic on a trainer's rows. It gives values, and has no derivative."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import Attention
from jaxllm.layers.batch import Batch
from jaxllm.layers.deferred import value_of
from jaxllm.layers.experts import EXPERTS_TAP
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.state import PageSpec
from jaxllm.models.training.rows import Rows
from jaxllm.models.training.steps import MAX_TOKENS, Steps
from jaxllm.runtime.jax_settings import default_tracing
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import write_pages
from pallas_kernels.segments import Segments
from pallas_kernels.softmax import log_probabilities

MAX_LOGITS = 2**28  # at once, on each device

_Function = Callable[..., Any]


class EngineForm(Protocol):
    """Makes the engine's layers from a trainer's. It is hashable."""

    @property
    def backend(self) -> Backend: ...

    def plain(self, model: Any) -> Any:
        """A copy that shares its arrays, and has no wrappers around its layers."""

    def laid_out(self, part: Any, num_tokens: int) -> Any:
        """A part of such a copy, which it uses up, for steps of that size."""


class EnginePass:
    """Each method is one stage, with the arguments and results of the ordinary pass's."""

    def __init__(self, model: Any, rows: Rows, sequences: Sequences) -> None:
        self._form: EngineForm = model.engine_form
        self._rows, self._is_packed = rows, sequences.segments is not None
        segments = sequences.segments or Segments.whole(*sequences.rope_positions.shape)
        self._sequences = replace(sequences, segments=segments, may_use_cudnn=False)
        self._model = self._form.plain(model)
        self._decoder, self._layers = self._model.model, list(self._model.model.layers)
        del self._decoder.layers

    def embed(self, token_ids: jax.Array) -> Any:
        return self._run(_ByToken(_embed), self._decoder, token_ids)

    def layer(self, index: int, x: jax.Array, lent: Any, own_input: Any, routes: Any) -> Any:
        """Its state is None unless it lends it. The experts that it chose come second."""
        stage = _Layer(self._decoder.after_layer, index in self._decoder.donors)
        return self._run(stage, self._layers[index], x, lent, own_input, routes)

    def last_norm(self, x: jax.Array) -> jax.Array:
        return self._run(_ByToken(_last_norm), self._decoder.last_norm, x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self._run(_ByToken(_logits), self._model, hidden, most=self._num_logit_rows)

    def logprobs(self, hidden: jax.Array, targets: jax.Array, temperatures: jax.Array) -> jax.Array:
        by_row = hidden, targets, jnp.broadcast_to(temperatures[:, None], targets.shape)
        return self._run(_ByToken(_logprobs), self._model, *by_row, most=self._num_logit_rows)

    @property
    def _num_logit_rows(self) -> int:
        return max(1, MAX_LOGITS // self._model.vocab_size)

    def _run(self, stage: _Function, part: Any, *by_row: Any, most: int = MAX_TOKENS) -> Any:
        rows, (count, length) = self._rows, self._sequences.rope_positions.shape
        count //= rows.mesh.size if rows.mesh else 1
        steps = Steps.of(count, length, self._is_packed, self._form.backend, most)
        graph, state = nnx.split(part)
        arrays = lax.stop_gradient((state, (self._sequences, by_row)))
        if any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)):
            raise InvalidArgumentError(
                "inside shard_map, batch_invariant=True needs check_vma=False, since the engine's "
                "kernels do not say what their results vary over"
            )
        with default_tracing():
            return _unintercepted(_stage)(stage, self._form, rows, steps, graph, *arrays)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _stage(
    stage: _Function,
    form: EngineForm,
    rows: Rows,
    steps: Steps,
    graph: Any,
    state: Any,
    by_row: Any,
) -> Any:
    """Layers that are alike share a trace."""

    def call(state: Any, by_row: Any) -> Any:
        part = form.laid_out(nnx.merge(graph, state, copy=True), steps.num_tokens)
        return stage(part, steps, *by_row), ()

    # A layer's weights are laid out only once its input is there, so no two layers' copies exist
    # at once. Nor can XLA compute with constants on the host, whose functions round otherwise.
    return rows.on_each_device(call, *lax.optimization_barrier((state, by_row)))[0]


@dataclass(frozen=True)
class _ByToken:
    """A stage without state."""

    function: _Function

    def __call__(self, part: Any, steps: Steps, sequences: Sequences, by_row: Any) -> Any:
        def step(batch: Batch, state: None, *own: Any) -> Any:
            return state, self.function(part, *own)

        return steps.run(step, sequences, by_row)


@dataclass(frozen=True)
class _Layer:
    after_layer: _Function
    lends: bool

    def __call__(self, layer: Any, steps: Steps, sequences: Sequences, by_row: Any) -> Any:
        specs, lent = layer.state_spec(), by_row[1]
        if lent is not None:  # its pages are filled anew, since those of its donor are gone
            keys = lent.kv[0]
            specs = PageSpec(keys.shape[-2], keys.shape[-1], keys.dtype)
        windows = [x.config.window for _, x in nnx.iter_modules(layer) if isinstance(x, Attention)]
        step = partial(self._step, layer, specs)
        return steps.run(step, sequences, by_row, specs, windows)

    def _step(self, layer: Any, specs: Any, batch: Batch, state: Any, *by_token: Any) -> Any:
        x, lent, own_input, routes = by_token
        batch = replace(batch, routed_experts=routes, taps={EXPERTS_TAP: []})
        if lent is None:
            x, state = layer(x, state, batch)
        else:
            state = write_pages(state, lent.kv[0], lent.kv[1], *_places(batch))
            x, _ = layer(x, lent._replace(kv=state), batch)
        kv = None
        if self.lends:
            page_ids, offsets = _places(batch)
            kv = jnp.unstack(state[page_ids, :, :, offsets, : specs.head_dim], axis=2)
        routes = next(iter(batch.taps[EXPERTS_TAP]), None)
        return state, ((self.after_layer(layer, x, own_input), kv), routes)


def _places(batch: Batch) -> tuple[jax.Array, jax.Array]:
    [table] = batch.page_tables.values()
    return table.by_token, batch.positions % batch.backend.page_size


def _embed(decoder: Any, token_ids: jax.Array) -> Any:
    return decoder.embed(token_ids)


def _last_norm(norm: Any, x: jax.Array) -> jax.Array:
    return value_of(norm.deferred(x))


def _logits(model: Any, hidden: jax.Array) -> jax.Array:
    return model.head(hidden)


def _logprobs(
    model: Any, hidden: jax.Array, targets: jax.Array, temperatures: jax.Array
) -> jax.Array:
    return log_probabilities(model.head(hidden), targets, temperatures[:, None])


def _unintercepted(function: _Function) -> _Function:
    """Qwix would adapt every product once more."""
    qwix = sys.modules.get("qwix._src.interception")
    return qwix.disable_interceptions(function) if qwix else function
