"""Log-probabilities as the engine keeps them: 8 bytes an entry, where objects take about 200."""

import math
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from jaxllm.engine.sampling.settings import Logprobs
from jaxllm.outputs import Logprob


class PackedLogprobs:
    """A row for each token: the token itself, and then the `num_top` likeliest."""

    __slots__ = ("_ids", "_ranks", "_text_of", "_values", "_width")

    def __init__(self, num_top: int, text_of: Callable[[int], str] | None) -> None:
        self._width, self._text_of = 1 + num_top, text_of
        self._ids, self._values, self._ranks = array("i"), array("f"), array("i")

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def num_entries(self) -> int:
        return len(self._ids)

    def add_row(self, token_id: int, logprobs: Logprobs, row: int) -> float:
        """Returns the token's own."""
        own, num_top = logprobs.logprob.item(row), self._width - 1
        self._ids.fromlist([token_id, *logprobs.top_ids[row, :num_top].tolist()])
        self._values.fromlist([own, *logprobs.top_logprobs[row, :num_top].tolist()])
        self._ranks.append(logprobs.rank.item(row))
        return own

    def add_rows(self, token_ids: list[int], logprobs: Logprobs, rows: slice) -> None:
        top = rows, slice(self._width - 1)
        ids = np.column_stack([token_ids, logprobs.top_ids[top]])
        values = np.column_stack([logprobs.logprob[rows], logprobs.top_logprobs[top]])
        self._ids.frombytes(ids.astype(np.int32).tobytes())
        self._values.frombytes(values.astype(np.float32).tobytes())
        self._ranks.frombytes(logprobs.rank[rows].astype(np.int32).tobytes())

    def extend(self, later: "PackedLogprobs") -> None:
        self._ids += later._ids
        self._values += later._values
        self._ranks += later._ranks

    def own_entries(self) -> Iterator[tuple[int, Logprob]]:
        """The first of each row."""
        for row, rank in enumerate(self._ranks):
            id_, value = self._ids[row * self._width], self._values[row * self._width]
            yield id_, Logprob(value, rank, self._text_of(id_) if self._text_of else None)

    def __iter__(self) -> Iterator[dict[int, Logprob]]:
        ids, values, text_of = self._ids, self._values, self._text_of
        for start, own_rank in zip(range(0, len(ids), self._width), self._ranks, strict=True):
            row = {}
            for rank in range(self._width):
                id_, value = ids[start + rank], values[start + rank]
                if not rank or value > -math.inf:  # or the sampling settings ruled it out
                    row[id_] = Logprob(value, rank or own_rank, text_of(id_) if text_of else None)
            yield row
