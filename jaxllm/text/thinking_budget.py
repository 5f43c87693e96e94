"""Counts a sample's reasoning tokens, and says which tokens close its thought once they are spent.

Thoughts are found in the text, as the parsers find them, so a tag may be any number of tokens.
"""

import re
from collections.abc import Callable, Sequence
from copy import copy

from jaxllm.errors import InvalidArgumentError
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.parsers.channels import channel_state
from jaxllm.text.parsers.thinking import THOUGHT_TAGS, thinking_state
from jaxllm.text.spelling import spell
from jaxllm.text.tokenizer import Tokenizer

_CHANNELS = "openai_gptoss"
_REOPENING = (_CHANNELS, "gemma4")  # their parsers take a later thought as reasoning too
_CALL = "to=functions."
_ANALYSIS = (
    r"(to=functions\.[^<]*)?<\|channel\|>\s*analysis\b[^<]*(<\|constrain\|>[^<]*)?<\|message\|>"
)
_MESSAGE_END = r"<\|(end|call|return|endoftext|start|channel|constrain|message)\|>"
# The model may then call a tool. If it goes back to its analysis, it is led to its answer.
_AFTER_ANALYSIS = ("<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>")
_TAIL_LENGTH = 256  # characters, which is more than any tag or header has


class ThoughtFormat:
    """A reasoning format in one vocabulary. All requests share it."""

    def __init__(self, name: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.name, self.tokenizer, self.reopens = name, tokenizer, name in _REOPENING
        self.opening_id: int | None = None
        if name == _CHANNELS:
            self.opening_tag, closing_tag, sequels = "", "<|end|>", _AFTER_ANALYSIS
            self.opening, self.closing = re.compile(_ANALYSIS), re.compile(_MESSAGE_END)
        else:
            (self.opening_tag, closing_tag), sequels = THOUGHT_TAGS[name], ("", "")
            self.opening, self.closing = (re.compile(re.escape(x)) for x in THOUGHT_TAGS[name])
            if len(opening := spell(tokenizer, self.opening_tag)) == 1 and opening[0] < vocab_size:
                self.opening_id = opening[0]
        # A tag of several tokens may be partly written when the budget runs out.
        num_cuts = len(closing_tag) if len(spell(tokenizer, closing_tag)) > 1 else 1
        self._endings: list[dict[str, list[int]]] = [{} for _ in sequels]
        for endings, sequel in zip(self._endings, sequels, strict=True):
            for cut in reversed(range(num_cuts)):
                written, token_ids = closing_tag[:cut], spell(tokenizer, closing_tag[cut:] + sequel)
                text = written + tokenizer.decode_after(*tokenizer.plain_context, token_ids)
                if closing_tag in text and max(token_ids) < vocab_size:
                    endings[written] = token_ids
            if "" not in endings:
                raise InvalidArgumentError(
                    f"thinking_token_budget cannot apply, since the model has no tokens for "
                    f"{closing_tag + sequel!r}, which closes reasoning in the format {name}"
                )

    def ending(self, tail: str, is_first: bool) -> list[int]:
        """The tokens that close a thought whose text ends in `tail`."""
        endings = self._endings[0 if is_first else 1]
        return next(token_ids for written, token_ids in endings.items() if tail.endswith(written))


class ThinkingBudget:
    """One sample's place in its thoughts. The prompt's own tokens are not counted."""

    def __init__(self, format_: ThoughtFormat, num_tokens: int, prompt: str) -> None:
        self._format, self._num_left = format_, num_tokens
        tokenizer = format_.tokenizer
        self._detokenizer = Detokenizer(tokenizer, tokenizer.plain_context[0], skip_special=False)
        self._is_open = self._is_over = self._has_closed = False
        self._tail = ""  # the latest text since a thought opened or closed
        self._forced: Sequence[int] = ()
        if format_.name == _CHANNELS:
            header, in_body = channel_state(prompt)
            self._read(header + "<|message|>" * in_body)
        else:
            state = thinking_state(prompt, format_.name)
            self._is_open = state == "open"
            self._is_over = state == "closed" and not format_.reopens

    def fork(self) -> "ThinkingBudget":
        other = copy(self)
        other._detokenizer = self._detokenizer.fork()
        return other

    def may_intervene(self, num_tokens: int) -> bool:
        """Whether it may force or ban a token, now or after up to `num_tokens` more."""
        return bool(self._forced) or (self._num_left <= num_tokens and not self._is_over)

    @property
    def banned_id(self) -> int | None:
        """Or a model could open one empty thought after another."""
        is_spent = self._has_closed and self._num_left <= 0
        return self._format.opening_id if is_spent and not self._is_over else None

    def forced_id(self, may_follow: Callable[[list[int]], bool] | None) -> int | None:
        """The closing waits until it `may_follow`, as a grammar's does for a whole character."""
        if self._is_open and self._num_left <= 0 and not self._forced:
            ending = self._format.ending(self._tail, is_first=not self._has_closed)
            if may_follow is None or may_follow(ending):
                self._forced = ending
        return self._forced[0] if self._forced else None

    def advance(self, token_id: int) -> None:
        self._forced = self._forced[1:]
        if not self._is_over:
            was_open = self._is_open
            self._read(self._detokenizer.push(token_id))
            self._num_left -= was_open and self._is_open

    def _read(self, piece: str) -> None:
        format_, text = self._format, self._tail + piece
        while not self._is_over:
            if self._is_open:
                match = format_.closing.search(text)
            elif format_.reopens:
                match = format_.opening.search(text)
            else:  # only the start of the output can open it
                match = format_.opening.match(text := text.lstrip())
                self._is_over = not (match or format_.opening_tag.startswith(text))
            if not match:
                break
            if self._is_open:  # the next header may begin with this marker
                self._is_open, self._has_closed, self._is_over = False, True, not format_.reopens
                text = text[match.start() :]
            else:
                self._is_open, text = _CALL not in match[0], text[match.end() :]
        self._tail = text[-_TAIL_LENGTH:]
