"""Log-probabilities as the engine keeps them: 8 bytes an entry, where objects take about 200."""

import math
from array import array
from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np

from jaxllm.engine.sampling.settings import Logprobs
from jaxllm.outputs import Logprob


class PackedLogprobs:
    """A row for each token: the token itself, and then `num_top` likeliest or listed tokens."""

    __slots__ = ("_ids", "_listed_ids", "_ranks", "_text_of", "_values", "_width")

    def __init__(
        self,
        num_top: int,
        text_of: Callable[[int], str] | None,
        listed_ids: list[int] | None = None,
    ) -> None:
        self._width, self._text_of, self._listed_ids = 1 + num_top, text_of, listed_ids
        self._ids, self._values, self._ranks = array("i"), array("f"), array("f")

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def num_entries(self) -> int:
        return len(self._ids)

    def add_row(self, token_id: int, logprobs: Logprobs, row: int) -> float:
        """Returns the token's own log-probability."""
        own, rank, _ = logprobs.own[row]
        self._ids.append(token_id)
        self._values.append(own)
        self._ranks.append(rank)
        if self._listed_ids:
            self._ids.fromlist(self._listed_ids)
            self._values.frombytes(logprobs.listed[row, : self._width - 1].tobytes())
        elif self._width > 1:
            self._ids.frombytes(logprobs.top_ids[row, : self._width - 1].tobytes())
            self._values.frombytes(logprobs.top_logprobs[row, : self._width - 1].tobytes())
        return own

    def add_rows(self, token_ids: list[int], logprobs: Logprobs, rows: slice) -> None:
        ids, values = np.array(token_ids, np.int32), logprobs.own[rows, 0]
        if self._width > 1:
            top = rows, slice(self._width - 1)
            ids = np.column_stack([ids, logprobs.top_ids[top]])
            values = np.column_stack([values, logprobs.top_logprobs[top]])
        self._ids.frombytes(ids.tobytes())
        self._values.frombytes(values.tobytes())
        self._ranks.frombytes(logprobs.own[rows, 1].tobytes())

    def extend(self, later: "PackedLogprobs") -> None:
        self._ids += later._ids
        self._values += later._values
        self._ranks += later._ranks

    def own_entries(self) -> Iterator[tuple[int, Logprob]]:
        """Each row's own token, with its entry."""
        ids, values = self._ids[:: self._width], self._values[:: self._width]
        texts = map(self._text_of, ids) if self._text_of else repeat(None)
        return zip(ids, map(Logprob, values, map(int, self._ranks), texts), strict=True)

    def __iter__(self) -> Iterator[dict[int, Logprob]]:
        if self._width == 1:
            return ({id_: entry} for id_, entry in self.own_entries())
        return map(self._row, range(0, len(self._ids), self._width), self.own_entries())

    def _row(self, start: int, own: tuple[int, Logprob]) -> dict[int, Logprob]:
        """As in vLLM, the rank of a listed token is its place in the list."""
        row, text_of = dict([own]), self._text_of
        for rank in range(1, self._width):
            id_, value = self._ids[start + rank], self._values[start + rank]
            if value > -math.inf or self._listed_ids:  # or the sampling settings ruled it out
                row[id_] = Logprob(value, rank, text_of(id_) if text_of else None)
        return row
