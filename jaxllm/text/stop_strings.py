"""Finds stop strings in text that arrives in pieces, by a few binary searches for each new byte.

An automaton would need fewer steps, but takes a node for every character of every string. The
text is UTF-8, so that each comparison is a `memcmp`.
"""

from bisect import bisect_right
from collections.abc import Iterable

# When a long partial match fails, its text is let go over several tokens, not searched at once.
_SPARE_SEARCHES = 64


class StopStrings:
    """A request's strings, sorted once for all of its samples."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted({stop.encode(errors="surrogatepass") for stop in stops})
        self.first_bytes = frozenset(stop[0] for stop in self._sorted)
        self._last_bytes = frozenset(stop[-1] for stop in self._sorted)
        # Reversed. With none the start of another, only a text's neighbour can be its start.
        self._endings: list[bytes] = []
        for ending in sorted(stop[::-1] for stop in self._sorted):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)

    def first_match(self, text: bytes, num_old: int) -> tuple[int, int] | None:
        """The span of the first stop string to end after `num_old` bytes. The longest wins ties."""
        if self._last_bytes.isdisjoint(text[num_old:]):
            return None
        backwards = text[::-1]
        for end in range(num_old + 1, len(text) + 1):
            if text[end - 1] in self._last_bytes:
                before = backwards[len(text) - end :]
                index = bisect_right(self._endings, before)
                if index and before.startswith(self._endings[index - 1]):
                    return end - max(len(x) for x in self._sorted if text.endswith(x, 0, end)), end
        return None

    def count_safe_bytes(self, text: bytes, max_searches: int) -> int:
        """Counts the first bytes, at which no stop string can start whatever follows the text."""
        for start, byte in enumerate(text):
            if byte in self.first_bytes:
                rest = text[start:]
                index = bisect_right(self._sorted, rest)
                is_open = index < len(self._sorted) and self._sorted[index].startswith(rest)
                if is_open or not max_searches:
                    return start
                max_searches -= 1
        return len(text)


class StopFinder:
    """Holds back what could be the start of a stop string in one sample, until that is decided."""

    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = b""

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string if `piece` completed one."""
        new = piece.encode()
        if not self._held and self._stops.first_bytes.isdisjoint(new):
            return piece, None
        text = self._held + new
        # The first to end wins, so the result is the same however the text was split.
        if may_stop and (span := self._stops.first_match(text, len(self._held))):
            (start, end), self._held = span, b""
            return text[: end if self._include_stop else start].decode(), text[start:end].decode()
        safe = self._stops.count_safe_bytes(text, len(new) + _SPARE_SEARCHES)
        self._held = text[safe:]
        return text[:safe].decode(), None

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode()
