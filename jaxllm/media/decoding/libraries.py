"""The libraries of the `media` extra, which are imported only when media arrive."""

from importlib.util import find_spec

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.processor import Modality

_MODULES = {"image": ("PIL",), "audio": ("av", "soxr")}


def missing_library(modality: Modality) -> str | None:
    """Why this modality cannot be decoded here, if it cannot. Nothing is imported."""
    for name in _MODULES[modality]:
        if find_spec(name) is None:
            return f"{modality} input needs the module {name}: pip install 'jaxllm[media]'"
    return None


def require_libraries(modality: Modality) -> None:
    if reason := missing_library(modality):
        raise InvalidArgumentError(reason)
