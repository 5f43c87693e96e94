"""What the operator chose, and the server's fixed limits."""

from dataclasses import dataclass
from pathlib import Path

READ_TIMEOUT_S = 30.0  # for a request's head, and for a pause in its body
WRITE_TIMEOUT_S = 60.0  # for a client to read any of a reply that has filled the buffers
MIN_BODY_BYTES_PER_S = 2**12
MAX_HEAD_BYTES = 2**16
SMALL_BYTES = 2**16  # such a body is parsed on the event loop, and counts against no budget
NUM_LARGEST_BODIES = 8  # the budget for bodies
MAX_UNSENT_BYTES = 2**30
MAX_JSON_DEPTH = 128
MAX_JSON_OBJECTS = 2**19  # enough for a `logit_bias` on every token of any vocabulary
MAX_SAMPLES = 4096  # in one request: prompts times `n`
MAX_REPEATED_ENTRIES = 2**20  # a prompt's tokens and their logprobs, in samples after the first


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_keys: tuple[str, ...] = ()
    enable_sleep_mode: bool = False
    weights_dir: Path | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    enable_log_requests: bool = False
    max_log_len: int = 2000
    max_body_bytes: int = 2**25
    max_queued_samples: int = 2**14
    max_awake_models: int | None = None
    idle_sleep_seconds: float | None = None
    switch_timeout: float = 5.0
    shutdown_timeout: float = 30.0
