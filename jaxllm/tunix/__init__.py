"""jaxllm as the rollout engine of Tunix. `Rollout` is public; see `docs/tunix.md`."""

from importlib.util import find_spec

if not find_spec("tunix"):
    raise ModuleNotFoundError("Tunix is missing. docs/tunix.md has the command that installs it")

from jaxllm.tunix.rollout import Rollout

__all__ = ["Rollout"]
