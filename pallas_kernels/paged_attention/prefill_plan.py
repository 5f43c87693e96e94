"""Orders a large mixed step's tiles, and deals them out to the prefill kernel's blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backend import MOSAIC_PAGE_SIZE
from pallas_kernels.paged_attention.spans import Reach
from pallas_kernels.ragged import Ragged, Tiles
from pallas_kernels.window import Window

_RUNS_PER_SM = 6


class Work(NamedTuple):
    """One entry per tile. Those in use come first."""

    sequence: jax.Array
    first_token: jax.Array
    num_tokens: jax.Array
    first_position: jax.Array
    first_page: jax.Array
    num_steps: jax.Array
    first_key: jax.Array  # the earliest that any query of the sequence sees
    kv_len: jax.Array


def plan_work(
    tiles: Tiles,
    ragged: Ragged,
    window: Window,
    step_keys: int,
    num_sms: float,
    reach: Reach | None = None,
) -> tuple[Work, jax.Array]:
    """Also gives the bounds of the runs of tiles. `num_sms` is one block of heads' share."""
    first_position = tiles.kv_end - tiles.num_tokens
    first_page = window.first_visible(first_position) // MOSAIC_PAGE_SIZE
    key_end = tiles.kv_end if reach is None else reach.of_tile
    work = Work(
        *tiles[:3],
        first_position=first_position,
        first_page=first_page,
        num_steps=-((first_page * MOSAIC_PAGE_SIZE - key_end) // step_keys),
        first_key=window.first_visible(ragged.kv_lens - jnp.diff(ragged.query_starts))[
            tiles.sequence
        ],
        kv_len=ragged.kv_lens[tiles.sequence],
    )
    # The longest go first, but a sequence's tiles stay together, so that its pages stay in L2.
    work = _take(work, jnp.argsort(work.kv_len)[::-1])
    work = _take(work, jnp.argsort(_start_times(work, num_sms)))
    num_runs = min(len(work.sequence), int(_RUNS_PER_SM * num_sms) + 1)
    return work, _cut_into_runs(_costs(work), num_runs)


def _take(work: Work, order: jax.Array) -> Work:
    return Work(*(x[order] for x in work))


def _costs(work: Work) -> jax.Array:
    """Starting and finishing a tile costs about as much as a step."""
    return jnp.where(work.num_tokens > 0, work.num_steps + 1.0, 0)


def _start_times(work: Work, num_sms: float) -> jax.Array:
    """As shares of the kernel's time.

    Decodes wait for memory and chunks for the tensor cores, so each kind is spread over all of it.
    Long tiles are brought forward, or the other SMs would finish long before theirs.
    """
    costs, is_decode = _costs(work), work.num_tokens == 1
    decodes, chunks = (jnp.cumsum(costs * kind) for kind in (is_decode, ~is_decode))
    spread = jnp.where(is_decode, decodes / (decodes[-1] + 1), chunks / (chunks[-1] + 1))
    own_time = costs * num_sms / (decodes[-1] + chunks[-1] + 1)
    return jnp.where(costs > 0, jnp.minimum(spread, 1 - 2 * own_time), jnp.inf)


def _cut_into_runs(costs: jax.Array, num_runs: int) -> jax.Array:
    """The runs' costs fall steadily to nothing, so that SMs that take them in turn finish together.

    Tiles are not cut, so fewer runs may be needed. The empty ones come last.
    """
    left = jnp.cumsum(costs[::-1])[::-1]
    share = jnp.minimum(jnp.ceil(num_runs * jnp.sqrt(left / (left[0] + 1))), num_runs)
    run = jnp.minimum(jnp.cumsum(jnp.diff(share, prepend=share[:1]) != 0), num_runs - 1)
    run = jnp.where(costs > 0, run, num_runs)
    return jnp.searchsorted(run, jnp.arange(num_runs + 1), method="compare_all")
