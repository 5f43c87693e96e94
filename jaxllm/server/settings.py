"""What the operator chose, and the server's fixed limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jaxllm._checks as check

READ_TIMEOUT_S = 30.0  # for a request's head, and for a pause in its body
WRITE_TIMEOUT_S = 60.0  # for a client to read any of a reply that has filled the buffers
MIN_BODY_BYTES_PER_S = 2**12
MAX_HEAD_BYTES = 2**16
SMALL_BYTES = 2**16  # such a body is parsed on the event loop, and counts against no budget
NUM_LARGEST_BODIES = 8  # the budget for bodies
BODY_BYTES, BODY_BYTES_WITH_MEDIA = 2**25, 2**27  # the default limits
MAX_UNSENT_BYTES = 2**30
MAX_MEDIA_BYTES = 2**33  # of downloads, and of the pixels and samples that requests hold
MAX_DOWNLOADING_REQUESTS = 128  # more wait, since each takes up to eight sockets
MAX_JSON_DEPTH = 128
MAX_JSON_OBJECTS = 2**19  # enough for a `logit_bias` on every token of any vocabulary
MAX_SAMPLES = 4096  # in one request: prompts times `n`
MAX_REPEATED_ENTRIES = 2**20  # a prompt's tokens and their logprobs, in samples after the first
MAX_ADAPTERS = 1024  # over all models
MAX_ADAPTER_NAME_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Each model may have its own."""

    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    default_chat_template_kwargs: dict[str, Any] | None = None
    enable_force_include_usage: bool = False
    return_tokens_as_token_ids: bool = False
    routed_experts_format: str = "vllm"
    warm_up: bool | None = None  # by default, on a GPU


@dataclass(frozen=True)
class AdapterSpec:
    name: str
    path: str  # as it was given
    parent: str  # one of its model's names
    version: str | None = None  # that replies give in place of the base's


def check_adapter_name(what: str, name: str) -> str:
    """Routers split the gauge's lists of names at commas."""
    if not (0 < len(name) <= MAX_ADAPTER_NAME_LENGTH and name.isprintable() and "," not in name):
        limits = f"1 to {MAX_ADAPTER_NAME_LENGTH} printable characters, without a comma"
        check.refuse(what, limits, name)
    return name


@dataclass(frozen=True)
class ModelSpec:
    """A model that is to be served."""

    source: str
    names: list[str]
    engine_keywords: dict[str, Any]
    settings: ModelSettings
    adapters: Sequence[AdapterSpec] = ()


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    api_keys: tuple[str, ...] = ()
    metrics_without_key: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    enable_sleep_mode: bool = False
    weights_dir: Path | None = None
    log_level: str = "info"
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: str = ""
    disable_log_stats: bool = False
    enable_log_requests: bool = False
    max_log_len: int = 2000
    max_body_bytes: int | None = None
    max_stored_response_bytes: int = 2**28
    max_queued_samples: int = 2**14
    max_awake_models: int | None = None
    idle_sleep_seconds: float | None = None
    switch_timeout: float = 5.0
    shutdown_timeout: float = 30.0
