"""Runs one part of a model so that its backward pass needs only that part's inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxllm.models.training.rows import Rows

_Function = Callable[..., Any]


def run_stage(
    function: _Function,
    model: Any,
    part: nnx.Module,
    rows: Rows,
    *by_row: Any,
    is_layer: bool = False,
) -> Any:
    """`function(part, *by_row)`, checkpointed, and on each device for its own rows.

    Only what it changes is written back. `nnx.remat` writes all, which fails if `jit` has closed
    over the model, and would replace sharded weights by gathered ones.
    """
    graph, state = nnx.split(part)
    results, (values, added) = _stage(function, type(model), rows, graph, is_layer, state, by_row)
    nodes = dict(nnx.iter_graph(part)) if values or added else {}
    for path, value in values.items():  # such as the count of a dropout's keys
        nodes[path].set_value(value)
    for (path, name), attribute in added.items():  # such as Qwix's adapters, in its first call
        setattr(nodes[path], name, attribute)
    return results


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _stage(
    function: _Function,
    model_type: type,
    rows: Rows,
    graph: Any,
    is_layer: bool,
    state: Any,
    by_row: Any,
) -> Any:
    """Layers that are alike share a trace. Qwix's rules are known only by the model's type."""

    def call(state: Any, by_row: Any) -> Any:
        part = nnx.merge(graph, state, copy=True)
        nodes = dict(nnx.iter_graph(part))
        values = {path: x.get_value() for path, x in nodes.items() if isinstance(x, nnx.Variable)}
        attributes = {path: dict(vars(x)) for path, x in nodes.items() if isinstance(x, nnx.Module)}
        results = function(part, *by_row)
        changed = {p: x for p in values if (x := nodes[p].get_value()) is not values[p]}
        added = {
            (path, name): x
            for path, before in attributes.items()
            for name, x in vars(nodes[path]).items()
            if x is not before.get(name) and any(map(_is_array, jax.tree.leaves(x)))
        }
        return results, (changed, added)

    if is_layer:
        state, by_row = _finish_together((state, by_row))
    return jax.checkpoint(partial(rows.on_each_device, call))(state, by_row)


@jax.custom_jvp
def _finish_together(tree: Any) -> Any:
    """Each of these gradients waits for all, or XLA may put off those of many layers' weights,
    and hold the activations that they need."""
    return tree


@partial(_finish_together.defjvp, symbolic_zeros=True)
def _with_barrier(primals: Any, tangents: Any) -> Any:
    leaves = jax.tree.leaves(tangents[0])
    live = iter(lax.optimization_barrier([x for x in leaves if not isinstance(x, SymbolicZero)]))
    return primals[0], jax.tree.map(
        lambda x: x if isinstance(x, SymbolicZero) else next(live), tangents[0]
    )


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array)
