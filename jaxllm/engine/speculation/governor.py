"""Decides whether a step has drafts: when those that are likely to be accepted pay for them."""

from collections.abc import Callable

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.scheduler import Plan
from jaxllm.engine.speculation.costs import StepCosts
from jaxllm.engine.speculative_config import DraftRules

_MARGIN = 1.1
_FIRST_GUESS, _FIRST_WEIGHT = 0.7, 2.0  # the share of drafts accepted, and as if of so many chunks
_MEMORY = 0.95  # how much of the evidence outlasts a step
_TRIAL_STEPS = 4
_TRIAL_SHARE = 0.02  # of the time without drafts, that goes into trying them again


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
        self._rules, self._capacity, self._costs = rules, capacity, costs
        self._pick_bucket, self._has_draft = pick_bucket, has_draft
        self._mean_accepted, self._weight = _FIRST_GUESS * capacity.num_drafts, _FIRST_WEIGHT
        self._credit, self._trial_steps_left = 0.0, 0

    def num_drafts(self, plan: Plan, num_able: int) -> int:
        size, most = len(plan.chunks), self._capacity.num_drafts
        bucket = self._pick_bucket(size)
        if bucket not in self._capacity.draft_buckets or not self._has_draft():
            return 0
        if schedule := self._rules.schedule:
            return next(count for _, last, count in schedule if size <= last)
        return most if self._rules.synthetic_rates or self._pays(plan, bucket, num_able) else 0

    def note(self, num_accepted: int) -> None:
        self._weight += 1
        self._mean_accepted += (num_accepted - self._mean_accepted) / self._weight

    def _pays(self, plan: Plan, bucket: int, num_able: int) -> bool:
        size = len(plan.chunks)
        length = sum(chunk.end for chunk in plan.chunks) // size
        decode = self._costs.step(bucket, size, length)
        price = self._costs.drafts(max(bucket, plan.num_tokens), bucket, length)
        worth = decode * num_able / size  # of one more token for each
        self._weight *= _MEMORY if plan.chunks[0].is_decoding else 1
        if self._mean_accepted * worth > _MARGIN * price:
            return True
        self._credit = min(self._credit + _TRIAL_SHARE * decode, _TRIAL_STEPS * price)
        if self._capacity.num_drafts * worth <= _MARGIN * price:
            return False
        if not self._trial_steps_left and self._credit >= _TRIAL_STEPS * price:
            self._credit, self._trial_steps_left = 0.0, _TRIAL_STEPS
        is_trial = self._trial_steps_left > 0
        self._trial_steps_left -= is_trial
        return is_trial
