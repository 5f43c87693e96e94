"""Whether to run all the combinations that CI only samples."""

import os

IS_EXHAUSTIVE = bool(os.environ.get("JAXLLM_EXHAUSTIVE"))


def in_ci(some, others):
    """`some` cases always run, and the `others` only in an exhaustive run."""
    return [*some, *others] if IS_EXHAUSTIVE else [*some]
