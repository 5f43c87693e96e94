"""jaxllm as the rollout engine of TRL. `Rollout` is public; see `docs/trl.md`.

It imports none of TRL, PEFT and torch, and uses only the objects that the trainer hands it.
"""

from jaxllm.trl.rollout import Rollout

__all__ = ["Rollout"]
