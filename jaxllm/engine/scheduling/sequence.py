"""What the scheduler knows about one sample of one request."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxllm.engine.scheduling.media import PromptMedia

# What decides a page's contents beside its tokens: a position, and bytes that enter the key there.
Salts = tuple[tuple[int, bytes], ...]


class SharedPrompt:
    """A request's prompt, which all of its samples share."""

    __slots__ = ("awaited_key", "media", "page_keys", "salts", "token_ids")

    def __init__(
        self, token_ids: Iterable[int], salts: Salts = (), media: PromptMedia | None = None
    ) -> None:
        self.token_ids, self.salts, self.media = array("i", token_ids), salts, media
        self.page_keys: list[bytes] = []
        self.awaited_key = b""  # of a page that another sequence was last seen to be computing


@dataclass(eq=False, slots=True)
class Sequence:
    """Always `num_computed <= num_scheduled <= num_known`; the gap at the top is work to do.

    The last two count the drafts in flight as if all will be accepted.
    """

    prompt: SharedPrompt
    max_length: int
    reads_cache: bool = True  # false while the prompt's own log-probabilities are wanted
    priority: int = 0  # lower is sooner
    adapter: bytes = b""  # its digest
    output_ids: list[int] = field(default_factory=list)
    length: int = field(init=False)  # of the prompt and the output
    num_unread: int = 0  # tokens that are sampled but still only on the device
    num_scheduled: int = 0
    num_computed: int = 0
    num_cached_tokens: int | None = None  # at the first admission
    slot: int = 0  # 0 unless running
    adapter_slot: int = 0  # likewise
    is_finished: bool = False
    may_draft: bool = True
    kept_from: str | None = None  # the oldest weights behind its state, if those are replaced
    anchors: tuple[int, ...] = ()  # lengths from which a later request is likely to resume
    passing_snapshot: bytes = b""  # the key of its latest snapshot that is not at an anchor
    _page_keys: list[bytes] = field(default_factory=list)  # of pages that hold some output

    def __post_init__(self) -> None:
        self.length = len(self.prompt.token_ids) + len(self.output_ids)

    @property
    def num_known(self) -> int:
        return self.length + self.num_unread

    def extend(self, token_ids: list[int]) -> None:
        self.output_ids += token_ids
        self.length += len(token_ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.prompt.token_ids
        if start >= len(prompt):
            return self.output_ids[start - len(prompt) : stop - len(prompt)]
        return prompt[start:stop].tolist() + self.output_ids[: max(0, stop - len(prompt))]

    def page_keys(self, start: int, stop: int, page_size: int) -> list[bytes]:
        """A page's key is a digest of every token and salt up to the page's end."""
        shared, own = self.prompt.page_keys, self._page_keys
        num_shared = len(self.prompt.token_ids) // page_size
        missing, salts = range(len(shared) + len(own), stop), dict[int, bytes]()
        for position, salt in self.prompt.salts if missing else ():
            if (index := position // page_size) in missing:
                # At a fixed size, so that none run together.
                entry = position.to_bytes(4) + hashlib.sha256(salt).digest()
                salts[index] = salts.get(index, b"") + entry
        for index in missing:
            tokens = array("i", self.tokens(index * page_size, (index + 1) * page_size))
            key = hashlib.sha256((own or shared or [b""])[-1] + tokens.tobytes())
            if index in salts:
                key.update(salts[index])
            (shared if index < num_shared else own).append(key.digest())
        return shared[start:stop] + own[max(0, start - num_shared) : max(0, stop - num_shared)]
