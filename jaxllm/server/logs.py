"""The form of a server's log: each line has its time and level, and says whom it is about."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jaxllm._reporting import Subject, logger, subject, tqdm
from jaxllm.errors import JaxLLMError

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(subject)s%(message)s"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        about = subject.get() or Subject()
        tags = {"model": about.model, "request": about.request_id}
        named = " ".join(f"{key}={value}" for key, value in tags.items() if value)
        record.subject = named and f"[{named}] "
        try:
            tqdm.write(self.format(record), file=sys.stderr)  # above any progress bar
        except Exception:
            self.handleError(record)


def set_up_logging(level: str) -> None:
    """A program that has set up logging of its own keeps it."""
    logging.basicConfig(format=_FORMAT, datefmt="%Y-%m-%dT%H:%M:%S%z", handlers=[_Handler()])
    logger.setLevel(level.upper())


@contextmanager
def about_model(name: str) -> Iterator[None]:
    """Errors and the log name it, if there is a name. So do the threads of an engine begun here."""
    token = subject.set(Subject(name))
    try:
        yield
    except JaxLLMError as error:
        if name:
            error.args = (f"model {name!r}: {error}",)
        raise
    finally:
        subject.reset(token)


@contextmanager
def about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except JaxLLMError as error:
        error.args = (f"adapter {name!r}: {error}",)
        raise
