"""Gathers the experts that each sample's tokens were routed to, in the host's memory."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxllm.engine.requests.completion import Completion
from jaxllm.engine.scheduling.cache_manager import CacheManager
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Plan
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.experts import EXPERTS_TAP
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers, tap_shape
from pallas_kernels.window import NO_WINDOW


def route_spec(model: CausalLM) -> jax.ShapeDtypeStruct:
    """One token's `[layer, choice]`, in the smallest type that numbers every expert."""
    if (tap := tap_shape(model, EXPERTS_TAP, 1)) is None:
        raise InvalidArgumentError("enable_return_routed_experts needs a model with experts")
    count = max(layer.whole.num_experts for layer in expert_layers(model).values())
    return jax.ShapeDtypeStruct((tap.shape[0], tap.shape[2]), np.min_scalar_type(count - 1))


class RouteRecorder:
    """A prefix hit computes nothing, so each page of global attention has its tokens' routes too.

    A sample keeps the routes that led to its tokens, even if a preemption computes them again.
    """

    def __init__(self, spec: jax.ShapeDtypeStruct, capacity: Capacity, has_hits: bool) -> None:
        if has_hits and NO_WINDOW not in capacity.num_pages:
            raise InvalidArgumentError(
                "for a model without global attention, enable_return_routed_experts needs "
                "enable_prefix_caching=False"
            )
        self._spec, self._page_size = spec, capacity.page_size
        self._row_bytes = spec.size * spec.dtype.itemsize
        num_pages = 1 + capacity.num_pages[NO_WINDOW] if has_hits else 0
        self._by_page = np.zeros((num_pages, self._page_size, *spec.shape), spec.dtype)

    def record(
        self,
        plan: Plan,
        token_ids: list[list[int]],
        routes: np.ndarray,
        completions: Mapping[Sequence, Completion],
        cache: CacheManager,
    ) -> None:
        """Takes a step's `[token, layer, choice]`, before the scheduler learns of its end."""
        for sequence, _ in plan.admitted:
            if completion := completions.get(sequence):
                self._take_cached(completion, cache)
        first = 0
        for chunk, own_tokens in zip(plan.chunks, token_ids, strict=False):
            if completion := completions.get(chunk.sequence):
                count = len(own_tokens) if chunk.is_decoding else chunk.end - chunk.start
                rows, start = routes[first : first + count], chunk.sequence.num_computed
                completion.routes += rows[max(0, self._end_of(completion) - start) :].tobytes()
                if len(self._by_page):
                    self._store(rows, start, cache.global_pages(chunk.sequence))
            first += chunk.end - chunk.start

    def result(self, completion: Completion) -> np.ndarray | None:
        """No step has read a sample's last token. None if it ended before its prompt did."""
        end = len(completion.sequence.prompt.token_ids) + max(0, completion.num_generated - 1)
        if completion.is_pooled or not completion.times.first_token:
            return None
        rows = np.frombuffer(completion.routes, self._spec.dtype).reshape(-1, *self._spec.shape)
        return rows[: end - completion.params.routed_experts_prompt_start]

    def _end_of(self, completion: Completion) -> int:
        """The first position whose routes it still wants."""
        num_rows = len(completion.routes) // self._row_bytes
        return completion.params.routed_experts_prompt_start + num_rows

    def _take_cached(self, completion: Completion, cache: CacheManager) -> None:
        if not completion.num_generated:  # what it had may be from weights that gave it no token
            completion.routes = bytearray()
        start, end = self._end_of(completion), completion.sequence.num_computed
        size = self._page_size
        if start < end:
            pages = cache.global_pages(completion.sequence)[start // size : end // size]
            rows = self._by_page[pages].reshape(-1, *self._spec.shape)
            completion.routes += rows[start % size :].tobytes()

    def _store(self, rows: np.ndarray, start: int, pages: np.ndarray) -> None:
        index, offset = divmod(start, self._page_size)
        while len(rows):
            count = min(len(rows), self._page_size - offset)
            self._by_page[pages[index], offset : offset + count] = rows[:count]
            rows, index, offset = rows[count:], index + 1, 0
