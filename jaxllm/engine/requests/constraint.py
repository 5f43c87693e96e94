"""Which tokens one sample may write next, by all of its request's rules together."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from jaxllm.engine.requests.request import Request
from jaxllm.engine.requests.token_rules import allows, ban, describe_dead_end
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.text.thinking_budget import ThinkingBudget


class _AfterDraft(NamedTuple):
    token_id: int
    budget: ThinkingBudget | None
    dead_end: str | None


class Constraint:
    """A grammar has the last word, then the thinking budget, and then the lists of tokens."""

    def __init__(self, request: Request, sequence: Sequence) -> None:
        self._rules, self._sequence = request.token_rules, sequence
        self._grammar = request.grammar and request.grammar.fork()
        self._budget = request.thinking_budget and request.thinking_budget.fork()
        self._min_position = len(sequence.prompt.token_ids) + request.params.min_tokens
        self.dead_end: str | None = None  # why the token that is being sampled is void
        self._ahead: list[_AfterDraft] = []

    @staticmethod
    def of(request: Request, sequence: Sequence) -> "Constraint | None":
        is_free = not (request.grammar or request.token_rules or request.thinking_budget)
        return None if is_free else Constraint(request, sequence)

    @property
    def needs_previous_token(self) -> bool:
        """Whether `fill_mask` must wait for the token that is still in flight."""
        if self._grammar or (self._rules and self._rules.depends_on_output):
            return True
        num_before = max(1, self._sequence.num_unread - 1)
        return self._budget is not None and self._budget.may_intervene(num_before)

    @property
    def can_look_ahead(self) -> bool:
        return self._grammar is None or self._grammar.can_look_ahead

    @property
    def needs_mask(self) -> bool:
        return self._rules is not None or self.needs_previous_token

    @property
    def error(self) -> str | None:
        return self._grammar.error if self._grammar else None

    def fill_mask(self, mask: np.ndarray, position: int) -> None:
        """Clears the bits of the tokens that may not stand at `position`. All are set at first."""
        self._ahead.clear()
        self.dead_end = self._fill(mask, position, self._budget, []) or self.dead_end

    def fill_ahead(self, masks: np.ndarray, position: int, drafts: list[int]) -> None:
        """After `fill_mask` for the first row: the next rows, as if each draft were accepted.

        It stops at a draft that cannot be, since the rows after that one are dropped.
        """
        grammar, budget, dead_end = self._grammar, self._budget, self.dead_end
        with grammar.looking_ahead() if grammar else nullcontext(None) as advance:
            for count, token_id in enumerate(drafts, start=1):
                is_possible = not dead_end and allows(masks[count - 1], token_id)
                if not is_possible or (advance and not advance(token_id)):
                    return
                if budget := budget and budget.fork():
                    budget.advance(token_id)
                dead_end = self._fill(masks[count], position + count, budget, drafts[:count])
                self._ahead.append(_AfterDraft(token_id, budget, dead_end))

    def advance(self, token_id: int) -> bool:
        """False once nothing more can follow."""
        if self._ahead and self._ahead[0].token_id == token_id:
            _, self._budget, self.dead_end = self._ahead.pop(0)
        else:
            self._ahead.clear()
            if self._budget:
                self._budget.advance(token_id)
        return self._grammar is None or self._grammar.advance(token_id)

    def _fill(
        self, mask: np.ndarray, position: int, budget: ThinkingBudget | None, drafts: list[int]
    ) -> str | None:
        """Fills the mask. If no token is left, it gives the reason."""
        grammar, rules = self._grammar, self._rules
        if (
            budget
            and (forced := budget.forced_id(grammar.accepts if grammar else None)) is not None
        ):
            mask[:] = 0
            mask.view(np.uint32)[forced // 32] = 1 << forced % 32
            return None
        banned = budget.banned_id if budget and not grammar else None
        if grammar:
            grammar.fill_mask(mask)
        elif banned is not None:
            ban(mask, np.array([banned], np.int32))
        if rules:
            is_early = position < self._min_position and not grammar
            mask &= rules.early_mask if is_early else rules.mask
            rules.ban_word_endings(mask, self._sequence.output_ids, drafts)
            if not mask.any() and not self.error:
                others = {"structured_outputs": grammar, "min_tokens": is_early}
                others["thinking_token_budget"] = banned is not None
                mask[:] = -1
                return describe_dead_end(rules.names + [x for x in others if others[x]])
        return None
