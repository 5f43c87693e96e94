"""Chooses a request's replica: the one that holds its prefix, unless that one is overloaded."""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from jaxllm.engine.scheduling.sequence import Salts

# How many more samples than the least loaded a replica may have, for a prompt that it holds whole.
_SLACK_SAMPLES, _SLACK_SHARE = 16, 0.25


class Router:
    """It remembers where it sent each page of each prompt, and asks no replica what it holds.

    A wrong guess costs a prefill and nothing else, so the keys need not be those of the cache.
    """

    def __init__(
        self, num_replicas: int, page_size: int, num_pages: int, max_num_seqs: int
    ) -> None:
        """`num_pages` and `max_num_seqs` are one replica's. Without a prefix cache, no pages."""
        self._page_size, self._num_pages, self._max_num_seqs = page_size, num_pages, max_num_seqs
        self._pages = [OrderedDict[int, None]() for _ in range(num_replicas)]  # the oldest first
        self._turns, self._num_routed = [0] * num_replicas, 0  # so that equals take turns
        self.loads = [0] * num_replicas  # unfinished samples, which the caller counts

    def route(self, token_ids: Sequence[int], salts: Salts, candidates: Sequence[int]) -> int:
        keys, loads = self._keys(token_ids, salts), self.loads
        held = {index: self._count_held(index, keys) for index in candidates}
        least = min(candidates, key=lambda x: (loads[x], -held[x], self._turns[x]))
        slack = _SLACK_SAMPLES + _SLACK_SHARE * sum(loads[x] for x in candidates) / len(candidates)

        def is_worth_it(index: int) -> bool:
            if loads[index] >= self._max_num_seqs > loads[least]:
                return False  # it would wait there, and could run here
            # So a chat template's first page does not draw every prompt to one replica.
            saved = (held[index] - held[least]) / max(1, len(keys))
            return loads[index] - loads[least] <= saved * slack

        chosen = max(
            filter(is_worth_it, candidates), key=lambda x: (held[x], -loads[x], -self._turns[x])
        )
        self._remember(chosen, keys)
        return chosen

    def forget(self, index: int | None = None) -> None:
        """One replica's cache is empty, or everyone's."""
        for pages in self._pages if index is None else [self._pages[index]]:
            pages.clear()

    def _keys(self, token_ids: Sequence[int], salts: Salts) -> list[int]:
        if not self._num_pages:
            return []
        tokens = array("i", token_ids)
        data, size = tokens.tobytes(), self._page_size * tokens.itemsize
        # A picture's salt joins at its own page, so a new one leaves the pages before it alone.
        by_page: dict[int, Salts] = {}
        for salt in salts:
            page = salt[0] // self._page_size
            by_page[page] = (*by_page.get(page, ()), salt)
        keys, key = [], 0
        for page, end in enumerate(range(size, len(data), size)):  # the last token is computed
            keys.append(key := hash((key, data[end - size : end], by_page.get(page))))
        return keys

    def _count_held(self, index: int, keys: list[int]) -> int:
        pages = self._pages[index]
        return bisect.bisect_left(keys, True, key=lambda key: key not in pages)

    def _remember(self, index: int, keys: list[int]) -> None:
        self._num_routed += 1
        self._turns[index], pages = self._num_routed, self._pages[index]
        for key in reversed(keys):  # a page then outlasts those after it, as the search assumes
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) > self._num_pages:
            pages.popitem(last=False)
