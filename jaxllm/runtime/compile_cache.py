"""Sets up JAX's cache of compiled programs on disk."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, config  # nothing public reaches a single entry

from jaxllm._reporting import logger

_MIN_CACHED_S = 0.05
_is_bypassed = ContextVar("jaxllm_bypasses_jax_cache", default=False)


@cache
def replace_damaged_entries() -> None:
    """By itself JAX warns, compiles, and keeps an unreadable entry, at every start.

    A process that is killed or runs out of space leaves such entries, since JAX writes in place.
    """
    read = compilation_cache.get_executable_and_time

    def read_or_remove(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        if _is_bypassed.get():
            return None, None
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception as error:
            if jax.config.values["jax_raise_persistent_cache_errors"] or not _remove(cache_key):
                raise
            logger.warning("replacing the compile cache's entry %s: %s", cache_key, error)
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]


@contextmanager
def without_jax_cache() -> Iterator[None]:
    """For what this thread compiles and keeps elsewhere. It follows `enable_disk_cache`."""
    token = _is_bypassed.set(True)
    try:
        with config.persistent_cache_min_compile_time_secs(math.inf):
            yield
    finally:
        _is_bypassed.reset(token)


def _remove(cache_key: str) -> bool:
    try:
        os.remove(f"{jax.config.values['jax_compilation_cache_dir']}/{cache_key}-cache")
    except OSError:  # the cache is remote or read-only, and JAX's own warning stands
        return False
    return True


def enable_disk_cache() -> None:
    """Keeps compiled programs between runs, unless the user has configured JAX's cache."""
    replace_damaged_entries()
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxllm"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # or JAX would warn for every program
    except OSError as error:
        logger.warning("compiled programs will not be kept between runs: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # A start needs dozens of small programs, each below JAX's default of a second.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_S)
