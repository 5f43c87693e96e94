"""Pairs a prompt's placeholders with its items, and expands them to a token for each row."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxllm.engine.requests.media import placing
from jaxllm.engine.requests.media.inputs import MediaInputs
from jaxllm.engine.requests.media.placing import Expanded
from jaxllm.errors import InvalidArgumentError
from jaxllm.media.processor import Processor
from jaxllm.text.media_parts import MediaPart, Pieces, render_with_media
from jaxllm.text.tokenizer import Tokenizer

_Encode = Callable[[str], list[int]]


class MediaPrompt:
    """Its items are counted at once, and prepared only when the rest of it has proved right."""

    def __init__(
        self,
        media: MediaInputs,
        parts: list[MediaPart],
        options: Mapping[str, Any] | None,
        require_tokenizer: Callable[[str], Tokenizer],
        check_rows: Callable[[int], None],
    ) -> None:
        self._processors = processors = media.processors_for(parts, options)
        self._tokenizer = require_tokenizer("a prompt with images or audio")
        self._prepare = lambda: media.prepare(parts, processors, check_rows)

    def from_chat(self, render: Callable[..., str], encode: _Encode) -> tuple[str, Expanded]:
        """Also gives the text, with its placeholders."""
        pieces = render_with_media(render, self._processors)
        text = "".join(x if isinstance(x, str) else self._processors[x].placeholder for x in pieces)
        return text, placing.expand_text(pieces, self._prepare(), self._tokenizer, encode)

    def from_text(self, text: str, encode: _Encode) -> Expanded:
        pattern = "|".join(map(re.escape, {x.placeholder for x in self._processors}))
        found = re.split(f"({pattern})", text)
        pieces: Pieces = [*found]
        pieces[1::2] = _number_items(found[1::2], self._processors)
        return placing.expand_text(pieces, self._prepare(), self._tokenizer, encode)

    def from_tokens(self, token_ids: list[int]) -> Expanded:
        items, tokenizer = self._prepare(), self._tokenizer
        if expanded := placing.find_expanded(token_ids, items, tokenizer):
            return expanded
        names = {x.placeholder for x in self._processors}
        for name in {x.row_token for x in self._processors} - names:
            if placing.token_id(tokenizer, name) in token_ids:
                raise InvalidArgumentError(f"the prompt's {name} tokens do not match its items")
        by_id = {placing.token_id(tokenizer, name): name for name in names}
        found = {position: by_id[x] for position, x in enumerate(token_ids) if x in by_id}
        numbers = _number_items(list(found.values()), self._processors)
        places = {position: items[x] for position, x in zip(found, numbers, strict=True)}
        return placing.expand_tokens(token_ids, places, tokenizer)


def _number_items(placeholders: list[str], processors: list[Processor]) -> list[int]:
    """Each placeholder stands for the next item of its modality."""
    numbers = {}
    for placeholder, modality in {x.placeholder: x.modality for x in processors}.items():
        own = [index for index, x in enumerate(processors) if x.placeholder == placeholder]
        if len(own) != (count := placeholders.count(placeholder)):
            raise InvalidArgumentError(
                f"the prompt has {count} of the placeholder {placeholder}, but multi_modal_data "
                f"has {len(own)} {modality} item(s)"
            )
        numbers[placeholder] = iter(own)
    return [next(numbers[x]) for x in placeholders]
