"""Runs one part of a model so that its backward pass needs only that part's inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxllm.models.training.rows import Rows

_Function = Callable[..., Any]


class _AddsVariablesError(Exception):
    pass


def run_stage(function: _Function, model: Any, part: nnx.Module, rows: Rows, *by_row: Any) -> Any:
    """`function(part, *by_row)`, checkpointed, and on each device for its own rows.

    `nnx.remat` would write every variable back, which fails if `jit` has closed over the model.
    """
    graph, state = nnx.split(part)
    try:
        results, changed = _stage(function, type(model), graph, rows, state, by_row)
    except _AddsVariablesError:  # as Qwix's first call does
        return function(part, *by_row)
    variables = dict(nnx.to_flat_state(nnx.state(part))) if changed else {}
    for path, value in changed.items():  # such as the count of a dropout's keys
        variables[path].set_value(value)
    return results


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _stage(
    function: _Function, model_type: type, graph: Any, rows: Rows, state: Any, by_row: Any
) -> Any:
    """Layers that are alike share a trace. Qwix's rules are known only by the model's type."""

    def call(state: Any, by_row: Any) -> Any:
        part = nnx.merge(graph, state, copy=True)
        before = _values(part)
        results = function(part, *by_row)
        if (after := _values(part)).keys() != before.keys():
            raise _AddsVariablesError
        return results, {path: x for path, x in after.items() if x is not before[path]}

    return jax.checkpoint(partial(rows.on_each_device, call))(state, by_row)


def _values(part: nnx.Module) -> dict[Any, Any]:
    nodes = nnx.iter_graph(part)
    return {path: x.get_raw_value() for path, x in nodes if isinstance(x, nnx.Variable)}
