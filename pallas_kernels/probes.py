"""Small problems on which a kernel must agree with its twin, for GPUs that have not been tested."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend, Operation
from pallas_kernels.causal_conv import ConvInputs, HeadLengths, causal_conv
from pallas_kernels.grouped_matmul import GroupedInputs, group_by_expert, grouped_matmul
from pallas_kernels.packed_matmul import Encoding, Packed, PackedInputs, packed_matmul
from pallas_kernels.packed_matmul.words import EVEN_E4M3
from pallas_kernels.paged_attention import AttentionInputs, paged_attention, pages_shape
from pallas_kernels.ragged import Ragged, Rollback
from pallas_kernels.recurrence import (
    RecurrenceInputs,
    SavedWrites,
    TokenInputs,
    recur,
    recur_tentatively,
)
from pallas_kernels.row_sums import NormInputs, rms_norm
from pallas_kernels.top_k import TopKInputs, top_k
from pallas_kernels.window import Window

TOLERANCE = 0.02  # of a row's length; rounding to bfloat16 explains up to half of it
_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_dynamic_slice_fusion": False,  # it misaligns a kernel's arguments
}
_NUM_ROWS, _NUM_COLUMNS = 128, 1024


class Probe(NamedTuple):
    operation: Operation
    function: Callable[..., Any]  # from a backend and `arrays` to arrays, all of them defined
    arrays: tuple[Any, ...]


def failures(probes: Iterable[Probe], backend: Backend, device: jax.Device) -> dict[Operation, str]:
    """Why each operation that fails does: its kernel raises an error, or strays from its twin."""
    options = _OPTIONS if device.platform == "gpu" else None
    found: dict[Operation, str] = {}

    def start(probe: Probe, backend: Backend) -> Future[Any]:
        arrays = jax.device_put(probe.arrays, device)
        try:  # tracing holds the GIL, so only the rest goes to a thread
            lowered = jax.jit(partial(probe.function, backend)).lower(*arrays)
        except Exception as error:
            failed = Future[Any]()
            failed.set_exception(error)
            return failed
        return pool.submit(lambda: jax.device_get(lowered.compile(options)(*arrays)))

    with ThreadPoolExecutor() as pool:
        runs = [(p.operation, start(p, backend), start(p, Backend())) for p in probes]
    for operation, kernel, twin in runs:
        if error := kernel.exception():
            first_line = str(error).strip().partition("\n")[0]
            found.setdefault(operation, f"{type(error).__name__}: {first_line[:200]}")
        elif not (worst := _worst_error(kernel.result(), twin.result())) <= TOLERANCE:
            reason = f"it differs from its twin by {worst:.0%}"
            found.setdefault(operation, "it gives NaN" if np.isnan(worst) else reason)
    return found


def attention_probe(
    backend: Backend,
    dtype: DTypeLike,
    page_dtype: DTypeLike,
    group: int,
    head_dim: int,
    has_window: bool,
    has_sinks: bool,
    has_spans: bool = False,
) -> Probe:
    """For `group` query heads to a KV head."""
    normal, window = _normal(dtype), Window(100 * has_window)
    pages = normal(*pages_shape(8, 1, head_dim, backend)).astype(page_dtype)
    table, kv_lens = np.array([[5, 2, 7, 0], [1, 6, 3, 4]], np.int32), [200, 70]
    ends = np.array([0, 68, 0], np.int32).repeat([4, 26, 2])  # a span from position 42

    def function(backend: Backend, q: jax.Array, sinks: Any, pages: Any, table: Any) -> Any:
        visible_end = jnp.asarray(ends) if has_spans else None

        def attend(q: jax.Array, ragged: Ragged) -> jax.Array:
            inputs = AttentionInputs(q, pages, table, ragged, head_dim**-0.5, window, sinks)
            return paged_attention(replace(inputs, visible_end=visible_end), backend)

        return (
            attend(q[:2], Ragged(jnp.arange(3), jnp.asarray(kv_lens), tokens_per_sequence=1)),
            attend(q, Ragged(jnp.array([0, 1, len(q)]), jnp.asarray(kv_lens))),
        )

    sinks = normal(group) if has_sinks else None
    return Probe("paged_attention", function, (normal(32, group, head_dim), sinks, pages, table))


def experts_probe(dtype: DTypeLike) -> Probe:
    normal = _normal(dtype)
    arrays = normal(128, _NUM_COLUMNS) / 32, normal(2, 2, _NUM_ROWS, _NUM_COLUMNS)

    def function(backend: Backend, x: jax.Array, weights: jax.Array) -> Any:
        return [_multiply_grouped(backend, rows.astype(dtype), weights) for rows in (x[:16], x)]

    return Probe("grouped_matmul", function, arrays)


def routing_probe(num_experts: int, num_choices: int) -> Probe:
    def function(backend: Backend, logits: jax.Array) -> Any:
        experts, weights = top_k(TopKInputs(logits, num_choices, softmax=True), backend)
        results = [experts[..., None], weights]  # so that each expert is a row
        for ids in (experts[:5], experts):
            groups = group_by_expert(ids, num_experts, backend)
            places = (
                groups.tile_experts[groups.rows // groups.tile_rows],
                groups.tokens[groups.rows],
            )
            results += [x[..., None] for x in places]
        return results

    return Probe("routing", function, (_normal(jnp.float32)(40, num_experts),))


def packed_probe(dtype: DTypeLike, encoding: Encoding, dtypes: Iterable[tuple[str, Any]]) -> Probe:
    """For weights whose `Packed` has arrays of these names and dtypes."""
    rng, encoding = np.random.default_rng(0), replace(encoding, in_size=_NUM_COLUMNS)

    def make(name: str, dtype: np.dtype) -> np.ndarray:
        if name.endswith("words"):
            codes = 8 if name == "high_words" else 2 if encoding.kind in ("e4m3", "uint8") else 4
            words = rng.integers(2**16, size=(2, 2, _NUM_ROWS, _NUM_COLUMNS // codes), dtype=dtype)
            return words & EVEN_E4M3 if encoding.kind == "e4m3" else words
        shape = 2, 2, _NUM_COLUMNS // encoding.columns_in_group(name), _NUM_ROWS
        if jnp.issubdtype(dtype, jnp.floating):
            return rng.uniform(0.5, 2, shape).astype(dtype)
        # Exponents near 127; a scale and a min; scales or zeros.
        offset = {"uint8": 120, "uint16": 0x300}.get(dtype.name, 0)
        return (rng.integers(1, 8, shape) + offset).astype(dtype)

    def function(backend: Backend, x: jax.Array, weights: Packed) -> Any:
        x = x.astype(dtype)
        dense = packed_matmul(PackedInputs(x[:3], weights[0, 0]), backend)
        return dense, _multiply_grouped(backend, x, weights)

    arrays: dict[str, Any] = {name: make(name, jnp.dtype(own)) for name, own in dtypes}
    x = _normal(dtype)(128, _NUM_COLUMNS) / 256
    return Probe("packed_matmul", function, (x, Packed(encoding, **arrays)))


def recurrence_probe(dtype: DTypeLike, key_dim: int, delta_rule: bool) -> Probe:
    normal, gates = _normal(dtype), np.random.default_rng(0).random((2, 16, 2), np.float32)
    q, k = (normal(2, 16, 1, key_dim) / 2 / key_dim**0.5).astype(dtype)
    by_token = TokenInputs(q, k, normal(16, 2, 64), -gates[0], gates[1])

    def function(backend: Backend, *arrays: Any) -> Any:
        describe = partial(RecurrenceInputs, delta_rule=delta_rule)
        return [recur(inputs, backend) for inputs in _decode_and_mixed(describe, *arrays)]

    return Probe("recurrence", function, (by_token, _normal(jnp.float32)(3, 2, 64, key_dim)))


def tentative_probe(dtype: DTypeLike, key_dim: int, delta_rule: bool, width: int) -> Probe:
    """Two steps of `width` tokens, of which the second keeps two of the first's."""
    _, _, (by_token, states) = recurrence_probe(dtype, key_dim, delta_rule)
    by_token = jax.tree.map(lambda x: np.resize(x, (width, *x.shape[1:])), by_token)
    shapes = (2 * width, 1, key_dim), (2 * width, 2), (width, 2, 64)
    saved = SavedWrites(*map(np.zeros, ((3, *x) for x in shapes), (dtype, "f4", "f4")))

    def function(backend: Backend, by_token: TokenInputs, states: Any, saved: SavedWrites) -> Any:
        one = jnp.ones(1, jnp.int32)
        for num_kept in (0, 2):
            ragged = Ragged(jnp.array([0, width]), one * (5 + num_kept + width), width)
            inputs = RecurrenceInputs(by_token, states, one, ragged, delta_rule)
            rollback = Rollback(one * num_kept, 0 * one, one, one)
            out, states, saved = recur_tentatively(inputs, saved, rollback, backend)
        return out, states

    return Probe("recurrence", function, (by_token, states, saved))


def convolution_probe(dtype: DTypeLike, num_taps: int) -> Probe:
    normal, tails = _normal(dtype), _normal(jnp.float32)(3, num_taps - 1, 1024)

    def function(backend: Backend, *arrays: Any) -> Any:
        describe = partial(ConvInputs, splits=(512,), heads=HeadLengths(128, (0.5,)))
        return [causal_conv(inputs, backend) for inputs in _decode_and_mixed(describe, *arrays)]

    arrays = normal(32, 1024), normal(num_taps, 1024), normal(1024), tails
    return Probe("causal_conv", function, arrays)


def norm_probe(dtype: DTypeLike, size: int) -> Probe:
    def function(backend: Backend, x: jax.Array, weight: jax.Array) -> Any:
        return rms_norm(NormInputs(x, weight, 1e-6), backend)

    normal = _normal(dtype)
    return Probe("rms_norm", function, (normal(3, size), normal(size)))


def _decode_and_mixed(describe: Callable[..., Any], by_token: Any, *others: Any) -> Any:
    """Two sequences, of which the second is new."""
    count, slots = len(jax.tree.leaves(by_token)[0]), jnp.array([2, 1])
    first_two = jax.tree.map(lambda x: x[:2], by_token)
    decode = Ragged(jnp.arange(3), jnp.array([9, 1]), tokens_per_sequence=1)
    mixed = Ragged(jnp.array([0, 1, count]), jnp.array([9, count - 1]))
    return describe(first_two, *others, slots, decode), describe(by_token, *others, slots, mixed)


def _multiply_grouped(backend: Backend, x: jax.Array, weights: jax.Array | Packed) -> jax.Array:
    return grouped_matmul(GroupedInputs(x, weights, None, jnp.array([1, 0]), lax.sub), backend)


def _normal(dtype: DTypeLike) -> Callable[..., Any]:
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32).astype(dtype)


def _worst_error(actual: Any, expected: Any) -> float:
    """Of any row, relative to its length. NaN, if there is one."""

    def by_row(actual: np.ndarray, expected: np.ndarray) -> float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        errors, lengths = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
        return np.max(errors / np.maximum(lengths, 1e-30))

    return float(np.max(jax.tree.leaves(jax.tree.map(by_row, actual, expected))))
