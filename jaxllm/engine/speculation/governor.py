"""Decides whether a step has drafts, by an account of the time that they save and cost.

The account is never overdrawn. So beyond its first balance, drafts lose at most its small income,
whatever the text. While they pay, it stays full and carries them through runs of bad luck.
"""

import math
from collections.abc import Callable
from functools import lru_cache

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Plan
from jaxllm.engine.speculation.costs import StepCosts
from jaxllm.engine.speculative_config import DraftRules

_MARGIN = 1.1  # on the price, which is only an estimate
_INCOME = 0.02  # of each step's time, which pays for trying drafts again
_TRIAL_STEPS, _MAX_STEPS = 4, 10  # what the balance covers when drafts resume, and at most
_BEST_ACCEPTANCE = 0.85  # drafts that need more to pay would not earn the cost of their trials
_LENGTH_MULTIPLE = 64  # so that most steps reuse the estimates of the one before


class Governor:
    """A step has all drafts or none, since its programs would compute the missing ones anyway."""

    def __init__(
        self,
        rules: DraftRules,
        capacity: Capacity,
        costs: StepCosts,
        pick_bucket: Callable[[int], int],
        has_draft: Callable[[], bool],
    ) -> None:
        self._rules, self._capacity = rules, capacity
        self._step_cost, self._drafts_cost = lru_cache(costs.step), lru_cache(costs.drafts)
        self._pick_bucket, self._has_draft = pick_bucket, has_draft
        self._balance, self._token_seconds, self._is_on = math.inf, 0.0, False

    def num_drafts(self, plan: Plan, num_able: int) -> int:
        size, most = len(plan.chunks), self._capacity.num_drafts
        bucket = self._pick_bucket(size)
        if bucket not in self._capacity.draft_buckets or not self._has_draft():
            return 0
        if schedule := self._rules.schedule:
            return next(count for _, last, count in schedule if size <= last)
        return most if self._rules.synthetic_rates or self._pay(plan, bucket, num_able) else 0

    def note(self, num_accepted: int) -> None:
        self._balance += num_accepted * self._token_seconds

    def _pay(self, plan: Plan, bucket: int, num_able: int) -> bool:
        size = len(plan.chunks)
        length = sum(chunk.end for chunk in plan.chunks) // size
        length += -length % _LENGTH_MULTIPLE
        decode = self._step_cost(bucket, size, length)
        price = _MARGIN * self._drafts_cost(bucket, bucket, length)
        self._token_seconds = decode / size
        self._balance = min(self._balance + _INCOME * decode, _MAX_STEPS * price)
        if plan.num_tokens > bucket:  # beside a prompt, which must not shrink the account
            price = _MARGIN * self._drafts_cost(plan.num_tokens, bucket, length)
        if _BEST_ACCEPTANCE * self._capacity.num_drafts * num_able * self._token_seconds <= price:
            return False
        self._is_on = self._balance >= price * (1 if self._is_on else _TRIAL_STEPS)
        self._balance -= price * self._is_on
        return self._is_on
