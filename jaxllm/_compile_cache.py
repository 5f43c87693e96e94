"""Has JAX replace an entry of its compile cache that it cannot read.

By itself it warns, compiles, and keeps the entry, at every start. A process that is killed or runs
out of space leaves such entries, since JAX writes them in place.
"""

import os
from functools import cache
from typing import Any

import jax
from jax._src import compilation_cache  # nothing public tells which entry failed

from jaxllm._reporting import logger


@cache
def replace_damaged_entries() -> None:
    read = compilation_cache.get_executable_and_time

    def read_or_remove(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception as error:
            if jax.config.values["jax_raise_persistent_cache_errors"] or not _remove(cache_key):
                raise
            logger.warning("replacing the compile cache's entry %s: %s", cache_key, error)
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]


def _remove(cache_key: str) -> bool:
    try:
        os.remove(f"{jax.config.values['jax_compilation_cache_dir']}/{cache_key}-cache")
    except OSError:  # the cache is remote or read-only, and JAX's own warning stands
        return False
    return True
