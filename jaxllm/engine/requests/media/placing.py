"""Gives the rows of prepared items their places among a prompt's tokens."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxllm.engine.requests.media.items import MediaItem
from jaxllm.engine.scheduling.media import PlacedCrop, PromptMedia
from jaxllm.engine.scheduling.sequence import Salts
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.processor import Crop, Processor
from jaxllm.text.media_parts import Pieces
from jaxllm.text.tokenizer import Tokenizer

_ITEM_SALT = b"\xfe"  # no `cache_salt` begins so, since it is UTF-8
# Roughly, for every tower: the inputs that make one position, and the number of positions at which
# its attention takes as long as its matmuls.
_VALUES_PER_PATCH, _PATCHES_PER_DOUBLING = 700, 4096


class TowerInfo(NamedTuple):
    """What a caller's thread must know of a tower."""

    processor: Processor
    max_size: int  # of a crop
    max_span: int | None  # the most rows that can see each other; None if they are causal
    tokens_per_patch: float  # its arithmetic, against the language model's

    def cost(self, crop: Crop) -> float:
        patches = sum(x.size for x in crop.arrays.values()) / _VALUES_PER_PATCH
        return self.tokens_per_patch * patches * (1 + patches / _PATCHES_PER_DOUBLING)


class Expanded(NamedTuple):
    """A prompt's tokens, and its items in their order, each with the positions of its rows."""

    token_ids: list[int]
    items: list[tuple[MediaItem, np.ndarray]]

    def __repr__(self) -> str:
        return f"<{len(self.items)} prepared items>"

    def require_kept(self, token_ids: list[int]) -> None:
        end = self.items[-1][1][-1] + 1
        if token_ids[:end] != self.token_ids[:end]:
            raise InvalidArgumentError("truncating this prompt would cut its images or audio")

    def salts(self) -> Salts:
        return tuple((int(rows[0]), _ITEM_SALT + b"".join(x.keys)) for x, rows in self.items)


def expand_text(
    pieces: Pieces, items: list[MediaItem], tokenizer: Tokenizer, encode: Callable[[str], list[int]]
) -> Expanded:
    """The text is expanded first, since the ends of an item's text may join their neighbours."""
    token_ids = encode("".join(x if isinstance(x, str) else items[x].prepared.text for x in pieces))
    array, names = np.array(token_ids), {x.processor.row_token for x in items}
    places = {name: np.flatnonzero(array == token_id(tokenizer, name)) for name in names}
    placed = []
    for piece in pieces:
        if isinstance(piece, str):  # where a row's token is only what someone typed
            places = {name: own[piece.count(name) :] for name, own in places.items()}
        else:
            item, name = items[piece], items[piece].processor.row_token
            rows, places[name] = np.split(places[name], [item.prepared.num_rows])
            placed.append((item, rows))
    if any(map(len, places.values())) or any(len(x) != y.prepared.num_rows for y, x in placed):
        raise InvalidArgumentError("the tokenizer does not keep the tokens of images or audio")
    return Expanded(token_ids, placed)


def expand_tokens(
    token_ids: list[int], places: Mapping[int, MediaItem], tokenizer: Tokenizer
) -> Expanded:
    """`places` has the position of each item's placeholder, in order."""
    expanded: list[int] = []
    placed, start = [], 0
    for position, item in places.items():
        expanded += token_ids[start:position]
        text, start = item.prepared.text, position + 1
        # Blank lines around an item make one token with those beside them, as they would in a text.
        if text[0].isspace() and (before := tokenizer.decode(expanded[-1:])).isspace():
            text, _ = before + text, expanded.pop()
        if text[-1].isspace() and (after := tokenizer.decode(token_ids[start:][:1])).isspace():
            text, start = text + after, start + 1
        own, rows = _tokens_and_rows(item, text, tokenizer)
        placed.append((item, len(expanded) + rows))
        expanded += own
    return Expanded(expanded + token_ids[start:], placed)


def find_expanded(
    token_ids: list[int], items: Sequence[MediaItem], tokenizer: Tokenizer
) -> Expanded | None:
    """None unless the prompt already has a token for each row, as an earlier output's does."""
    array, placed = np.array(token_ids), []
    for processor in {x.processor.modality: x.processor for x in items}.values():
        own = [x for x in items if x.processor.modality == processor.modality]
        places = np.flatnonzero(array == token_id(tokenizer, processor.row_token))
        ends = np.cumsum([x.prepared.num_rows for x in own])
        if not len(places) == ends[-1] > len(own):
            return None
        for item, rows in zip(own, np.split(places, ends[:-1]), strict=True):
            if np.ptp(rows - _tokens_and_rows(item, item.prepared.text, tokenizer)[1]):
                return None
            placed.append((item, rows))
    placed.sort(key=lambda pair: pair[1][0])
    is_in_turn = all(a[-1] < b[0] for (_, a), (_, b) in pairwise(placed))
    return Expanded(token_ids, placed) if is_in_turn else None


def token_id(tokenizer: Tokenizer, token: str) -> int:
    if len(token_ids := tokenizer.encode(token, add_special_tokens=False)) != 1:
        raise InvalidArgumentError(f"the tokenizer lacks {token}, which the model's media need")
    return token_ids[0]


def _tokens_and_rows(
    item: MediaItem, text: str, tokenizer: Tokenizer
) -> tuple[list[int], np.ndarray]:
    own = expand_text(
        [0],
        [item._replace(prepared=item.prepared._replace(text=text))],
        tokenizer,
        lambda whole: tokenizer.encode(whole, add_special_tokens=False),
    )
    return own.token_ids, own.items[0][1]


def place(expanded: Expanded, towers: Mapping[str, TowerInfo], salts: Salts) -> PromptMedia:
    """Prompts whose `salts` differ share no encoder output, as they share no page."""
    crops, spans = [], []
    for item, rows in expanded.items:
        tower, first = towers[modality := item.processor.modality], 0
        for crop, content in zip(item.prepared.crops, item.keys, strict=True):
            if crop.size > tower.max_size:
                raise InvalidArgumentError(
                    f"an {modality} of size {crop.size:,} is beyond the {tower.max_size:,} that "
                    "this engine's tower takes"
                )
            own, first = rows[first : first + crop.num_rows], first + crop.num_rows
            key = hashlib.sha256(repr((modality, content, salts)).encode()).digest()
            ends = int(own[0]), int(own[-1]) + 1
            crops.append(PlacedCrop(*ends, own, key, tower.cost(crop), modality, crop))
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if tower.max_span else ():
            if len(run) > (tower.max_span or 0):
                raise InvalidArgumentError(
                    f"an {modality}'s {len(run):,} tokens must be computed in one step, which has "
                    f"at most {tower.max_span:,}; raise max_num_batched_tokens"
                )
            spans.append((int(run[0]), int(run[-1]) + 1))
    return PromptMedia(tuple(crops), tuple(spans), *_rope_shifts(expanded))


def _rope_shifts(expanded: Expanded) -> tuple[np.ndarray | None, int]:
    grids = [(x.prepared.rope_positions, rows) for x, rows in expanded.items]
    if all(grid is None for grid, _ in grids):
        return None, 0
    shifts, shift, end = np.empty((3, grids[-1][1][-1] + 1), np.int32), 0, 0
    for grid, rows in grids:
        shifts[:, end : (end := rows[-1] + 1)] = shift
        if grid is not None:
            shifts[:, rows] += grid - np.arange(len(rows))
            shift += int(grid.max()) + 1 - len(rows)
    return shifts, shift
