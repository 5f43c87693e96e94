"""Serves LoRA adapters under names of their own. An engine knows each only by an id."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.adapter_library import AdapterLibrary
from jaxllm.engine.requests.request import LoadedAdapter
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.lora_request import LoRARequest
from jaxllm.server.logs import about_adapter
from jaxllm.server.settings import AdapterSpec, ModelSpec
from jaxllm.server.transport.replies import ApiError

_ids = itertools.count(1)  # a new one for each load, so that a load that fails replaces nothing


@dataclass(frozen=True)
class ServedAdapter:
    """One load of one name. Beyond `max_cpu_loras`, the library drops it and reads it again."""

    spec: AdapterSpec
    request: LoRARequest
    digest: bytes
    _library: AdapterLibrary
    _locate: Callable[[], str | Path]

    def find(self) -> LoadedAdapter | None:
        """Never waits. None if it needs `fetch`."""
        found = self._library.find(self.request)
        return found if found and found.digest == self.digest else None

    def fetch(self) -> LoadedAdapter:
        """On a worker thread. Its name must not come to mean whatever its files now hold."""
        try:
            self._locate()
            if (loaded := self._library.load(self.request)).digest == self.digest:
                return loaded
            self.drop()
            cause = "its files have changed"
        except (ApiError, InvalidArgumentError) as error:
            cause = str(error)
        problem = f"the adapter {self.spec.name!r} has left the host's memory"
        logger.error("%s, and cannot be read again: %r", problem, cause)
        raise ApiError(503, f"{problem}, and its files have changed since; load it again", "model")

    def drop(self) -> None:
        """Requests that hold it still finish."""
        self._library.remove(self.request.lora_int_id)


def load_adapter(
    library: AdapterLibrary, spec: AdapterSpec, locate: Callable[[], str | Path]
) -> ServedAdapter:
    """It blocks. `locate` checks where it may read from, now and before each later reading."""
    request = LoRARequest(spec.name, next(_ids), locate())
    adapter = ServedAdapter(spec, request, library.load(request).digest, library, locate)
    logger.info("loaded the adapter %r from %r", spec.name, spec.path)
    return adapter


def load_listed(library: AdapterLibrary, specs: Sequence[AdapterSpec]) -> dict[str, ServedAdapter]:
    """Those of --lora-modules, which may be anywhere."""
    adapters = {}
    for spec in specs:
        with about_adapter(spec.name):
            adapters[spec.name] = load_adapter(library, spec, partial(str, spec.path))
    return adapters


def check_listed(model: ModelSpec, options: EngineOptions) -> None:
    """Against the model's config, so that it waits for no weights, and opens no device."""
    if not model.adapters:
        return
    checkpoint = Checkpoint(
        model.source,
        dtype="float32",
        revision=options.revision,
        hf_overrides=options.hf_overrides,
        load_format="dummy",
        only_embeds=options.only_embeds,
    )
    library = AdapterLibrary(checkpoint.naming, options)
    for spec in model.adapters:
        with about_adapter(spec.name):
            library.read(spec.path)
