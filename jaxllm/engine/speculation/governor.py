"""Decides whether a step has drafts: when those that are likely to be accepted pay for them."""

import math
from collections.abc import Callable

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Plan
from jaxllm.engine.speculation.costs import StepCosts
from jaxllm.engine.speculative_config import DraftRules

_MARGIN = 1.1
_FIRST_GUESS, _FIRST_WEIGHT = 0.7, 2.0  # the share of drafts accepted, and as if of so many chunks
_MEMORY = 0.95  # how much of the evidence outlasts a step
_TRIAL_SHARE = 0.02  # of all time, that may be lost in trying drafts again
_TRIAL_STEPS, _MAX_CREDIT = 4, 12  # in steps whose drafts are all rejected


class Governor:
    """A step has all drafts or none, since its programs would compute the missing ones anyway.

    Time that drafts have saved is *credit*. It pays for them through a run of bad luck, and for
    trials when they are off.
    """

    def __init__(
        self,
        rules: DraftRules,
        capacity: Capacity,
        costs: StepCosts,
        pick_bucket: Callable[[int], int],
        has_draft: Callable[[], bool],
    ) -> None:
        self._rules, self._capacity, self._costs = rules, capacity, costs
        self._pick_bucket, self._has_draft = pick_bucket, has_draft
        self._mean_accepted, self._weight = _FIRST_GUESS * capacity.num_drafts, _FIRST_WEIGHT
        self._credit, self._token_seconds, self._is_on = 0.0, 0.0, False

    def num_drafts(self, plan: Plan, num_able: int) -> int:
        size, most = len(plan.chunks), self._capacity.num_drafts
        bucket = self._pick_bucket(size)
        if bucket not in self._capacity.draft_buckets or not self._has_draft():
            return 0
        if schedule := self._rules.schedule:
            return next(count for _, last, count in schedule if size <= last)
        return most if self._rules.synthetic_rates or self._pays(plan, bucket, num_able) else 0

    def note(self, num_accepted: int) -> None:
        self._credit += num_accepted * self._token_seconds
        self._weight += 1
        self._mean_accepted += (num_accepted - self._mean_accepted) / self._weight

    def _pays(self, plan: Plan, bucket: int, num_able: int) -> bool:
        size = len(plan.chunks)
        length = sum(chunk.end for chunk in plan.chunks) // size
        decode = self._costs.step(bucket, size, length)
        price = self._costs.drafts(max(bucket, plan.num_tokens), bucket, length)
        self._token_seconds = decode / size
        self._weight *= _MEMORY if plan.chunks[0].is_decoding else 1
        self._credit = min(self._credit + _TRIAL_SHARE * decode, _MAX_CREDIT * price)
        needed = _MARGIN * price / (self._token_seconds * num_able) if num_able else math.inf
        can_afford = self._credit >= price * (1 if self._is_on else _TRIAL_STEPS)
        may_pay = self._capacity.num_drafts > needed
        self._is_on = self._mean_accepted > needed or (may_pay and can_afford)
        self._credit = max(0, self._credit - price * self._is_on)
        return self._is_on
