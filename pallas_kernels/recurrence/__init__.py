"""The recurrences of Gated DeltaNet and Mamba-2, over a ragged batch.

Each head has a float32 state `S [value_dim, key_dim]`. For each token:

    S = S * exp(log_decay)
    u = strength * (v - S k)    with the delta rule: Gated DeltaNet, whose beta is the strength
    u = strength * v            without: Mamba-2, with its C, B, x and dt as q, k, v and strength
    S = S + outer(u, k)
    out = S q

Chunks of tokens round otherwise than single tokens, so an invariant backend takes each by itself.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.ragged import Ragged, Rollback
from pallas_kernels.recurrence import invariant_twin, twin
from pallas_kernels.recurrence.inputs import RecurrenceInputs, SavedWrites, TokenInputs
from pallas_kernels.recurrence.trained import recur_from_zero

__all__ = [
    "RecurrenceInputs",
    "SavedWrites",
    "TokenInputs",
    "kernel_obstacle",
    "recur",
    "recur_from_zero",
    "recur_tentatively",
]

_MAX_KEY_DIM = 128  # the state must fit in registers


def kernel_obstacle(key_dim: int, value_dim: int) -> str | None:
    """Why the kernels cannot take these sizes, if they cannot."""
    multiple = MOSAIC_CHANNEL_MULTIPLE
    if key_dim % multiple or value_dim % multiple or key_dim > _MAX_KEY_DIM:
        return f"no kernel takes a recurrent state of {value_dim} x {key_dim}"
    return None


def recur(inputs: RecurrenceInputs, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """An array like `v`, undefined for tokens that no sequence owns, and the new states."""
    (_, _, value_dim, key_dim), is_decode = inputs.states.shape, inputs.ragged.is_decode
    if not backend.has_kernel("recurrence") or kernel_obstacle(key_dim, value_dim):
        if backend.invariant:
            return invariant_twin.recur(inputs)
        return twin.update(inputs) if is_decode else twin.scan(inputs)
    # Imported late: the modules need a newer JAX than the twin does.
    from pallas_kernels.recurrence import hopper_scan, hopper_update, portable

    if backend.portable or backend.invariant:
        return portable.recur(inputs, backend.invariant)
    return hopper_update.update(inputs) if is_decode else hopper_scan.scan(inputs)


def recur_tentatively(
    inputs: RecurrenceInputs, saved: SavedWrites, rollback: Rollback, backend: Backend
) -> tuple[jax.Array, jax.Array, SavedWrites]:
    """As `recur`, but a state takes tentative tokens one step late, and only those that were kept.

    Until then their writes are in `saved`. A decoding sequence's tokens must all fit there.
    """
    implementation = twin.recur_tentatively
    if backend.has_kernel("recurrence") and not kernel_obstacle(*inputs.states.shape[:1:-1]):
        from pallas_kernels.recurrence import portable_tentative

        implementation = portable_tentative.recur
    out, states, saved = implementation(inputs, saved, rollback, backend.invariant)
    if inputs.ragged.tokens_per_sequence:
        return out, states, saved

    def of_prompts(x: jax.Array, fill: jax.Array | int = 0) -> jax.Array:
        index = jnp.arange(len(x)) + rollback.is_decoding.sum()
        return jnp.where(index < len(x), x.at[index].get(mode="clip"), fill)

    starts = of_prompts(inputs.ragged.query_starts, inputs.ragged.query_starts[-1])
    prompts = Ragged(starts, of_prompts(inputs.ragged.kv_lens))
    rest = replace(inputs, states=states, slots=of_prompts(inputs.slots), ragged=prompts)
    others, states = recur(rest, backend)
    return jnp.where((jnp.arange(len(out)) < starts[0])[:, None, None], out, others), states, saved
