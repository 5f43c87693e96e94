"""The keyword `speculative_config`."""

from dataclasses import dataclass

MAX_DRAFTS = 16


@dataclass(frozen=True)
class DraftRules:
    """How the engine uses its proposer."""

    # `(from, to, drafts)` by the number of sequences in a step. Without it, the engine decides.
    schedule: tuple[tuple[int, int, int], ...] | None = None
    draws: bool = False  # drafts are sampled with the target's noise, and not greedy
    # For each draft, the chance that it and all before it are accepted, whatever the target gives.
    synthetic_rates: tuple[float, ...] | None = None
