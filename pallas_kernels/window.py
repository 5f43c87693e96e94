"""How far back attention sees. Free of JAX, so that a scheduler can share the rule."""

from dataclasses import dataclass
from typing import Any

Position = Any  # an int, or an array of them


@dataclass(frozen=True, order=True)
class Window:
    """A query sees `size` positions, its own included, or all of them if `size` is 0.

    If `chunked`, it sees only those with the same `position // size` as its own.
    """

    size: int = 0
    chunked: bool = False

    def __bool__(self) -> bool:
        return self.size > 0

    def __str__(self) -> str:
        kind = "chunks" if self.chunked else "windows"
        return f"{kind} of {self.size}" if self else "global attention"

    def first_visible(self, query: Position) -> Position:
        if not self:
            return 0 * query
        if self.chunked:
            return query - query % self.size
        return (query - self.size + 1) * (query >= self.size)

    def sees(self, query: Position, key: Position) -> Any:
        return (self.first_visible(query) <= key) & (key <= query)


NO_WINDOW = Window()
