"""The log and the progress bars."""

import logging
import sys
import warnings
from contextvars import ContextVar
from dataclasses import dataclass

with warnings.catch_warnings():  # in a notebook without widgets, the text bars do as well
    warnings.filterwarnings("ignore", "IProgress not found")
    from tqdm.auto import tqdm

logger = logging.getLogger("jaxllm")


@dataclass
class Subject:
    """What a server's thread or task works for, which its lines of the log then name."""

    model: str = ""
    request_id: str = ""


subject = ContextVar[Subject | None]("jaxllm_subject", default=None)


class _FallbackHandler(logging.Handler):
    """Prints to stderr, unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            tqdm.write(f"jaxllm: {self.format(record)}", file=sys.stderr)


logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def progress_bar(label: str, total: int, unit: str, *, show: bool, keep: bool = True) -> tqdm:
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=unit == "B", disable=not show, leave=keep
    )


def format_bytes(num_bytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if abs(num_bytes) >= size:
            return f"{num_bytes / size:.2f} {unit}"
    return f"{num_bytes / 2**10:.1f} KiB"
