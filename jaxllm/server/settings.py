"""What the operator chose, and the server's fixed limits."""

from dataclasses import dataclass
from pathlib import Path

MAX_JSON_DEPTH = 128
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
