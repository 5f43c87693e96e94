"""Bounds the memory that all requests hold together. It runs on the event loop alone."""

from dataclasses import dataclass

from jaxllm.server.settings import SMALL_BYTES
from jaxllm.server.transport.replies import ApiError


@dataclass
class Budget:
    purpose: str
    total_bytes: int
    used_bytes: int = 0


class Share:
    """One request's. It may take half of what the others leave, so smaller ones still fit."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._held_bytes = budget, 0

    def resize(self, num_bytes: int) -> None:
        """A small request is free, and so is never refused."""
        budget, wanted = self._budget, max(0, num_bytes - SMALL_BYTES)
        others = budget.used_bytes - self._held_bytes
        if wanted > self._held_bytes and 2 * wanted > budget.total_bytes - others:
            self.check_alone(num_bytes)
            raise ApiError(429, f"the server is full: it has no room for more {budget.purpose}")
        budget.used_bytes, self._held_bytes = others + wanted, wanted

    def check_alone(self, num_bytes: int) -> None:
        """Refuses what would not fit even in an idle server."""
        if num_bytes - SMALL_BYTES > (limit := self._budget.total_bytes // 2):
            purpose = self._budget.purpose
            raise ApiError(400, f"one request may hold at most {limit:,} bytes of {purpose}")
