"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back whatever could be the start of a stop string, until that is decided."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string if `piece` completed one."""
        if not self._stops:
            return piece, None
        text = self._held + piece
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches and may_stop:
            # The first to end wins, so the result is the same however the text was split.
            end, start = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start], text[start:end]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
