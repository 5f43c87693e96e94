"""The adapters that callers have loaded, by id. The engine's thread sees only their contents."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax

import jaxllm._checks as check
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests.request import LoadedAdapter, Request
from jaxllm.errors import CheckpointError, EngineClosedError, InvalidArgumentError, as_jaxllm_error
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.files.naming import Naming
from jaxllm.lora_request import LoRARequest
from jaxllm.weights.adapter_slots.limits import SlotLimits

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class _Entry(NamedTuple):
    adapter: LoadedAdapter
    path: str
    is_from_memory: bool  # so it cannot be read again, and is never dropped


def keep_on_host(adapter: Adapter) -> LoadedAdapter:
    return LoadedAdapter(adapter.digest, adapter.on_host())


class AdapterLibrary:
    """For any thread but the engine's, in any state of sleep.

    A request holds the content that its id had when it was made, so nothing here can change it.
    """

    def __init__(
        self,
        naming: Naming,
        options: EngineOptions,
        keep: Callable[[Adapter], LoadedAdapter] = keep_on_host,
    ) -> None:
        """`keep` makes a copy of its own, in whichever form the engine takes."""
        self._naming, self._keep = naming, keep
        self._limits, self._max_entries = options.slot_limits(), options.adapters_on_host
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # the least recently used first
        self._lock, self._is_closed = threading.RLock(), False  # a finalizer may call `close`
        self._turns: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def read(self, source: Any) -> LoadedAdapter:
        """Loads any source of `read_adapter` under no id. It lasts while something holds it."""
        limits = self._require_usable()
        try:
            limits.check(adapter := read_adapter(source, self._naming))
            return self._keep(adapter)
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            raise as_jaxllm_error("loading an adapter", error) from error

    def check(self, lora_request: Any) -> LoRARequest:
        """Gives a copy, since the caller may change it later."""
        if not isinstance(lora_request, LoRARequest):
            check.refuse("lora_request", "a jaxllm.LoRARequest", lora_request)
        self._require_usable()
        return replace(lora_request)

    def find(self, lora_request: LoRARequest) -> LoadedAdapter | None:
        """Never waits. None if `load` would have to read files."""
        id_, path = lora_request.lora_int_id, lora_request.path
        with self._lock:
            entry = self._entries.get(id_)
            if path and lora_request.load_inplace:
                return None
            if entry and path in ("", entry.path):
                self._entries.move_to_end(id_)
                return entry.adapter
        if not path:
            raise InvalidArgumentError(
                f"the adapter {lora_request.name!r} has no lora_path, and none is loaded with "
                f"lora_int_id={id_}; give it to add_lora first"
            )
        if entry and entry.is_from_memory:
            raise InvalidArgumentError(
                f"lora_int_id={id_} is an adapter from memory. To replace it with {path!r}, "
                "set load_inplace=True"
            )
        return None

    def load(self, lora_request: LoRARequest, weights: Any = None) -> LoadedAdapter:
        """`weights` always replace the id's adapter. If loading fails, the id keeps its old one."""
        id_, is_from_memory = lora_request.lora_int_id, weights is not None
        with self._turn(id_):  # so that callers who come together read its files once
            if not is_from_memory and (found := self.find(lora_request)):
                return found
            try:
                adapter = self.read(weights if is_from_memory else lora_request.path)
            except CheckpointError:  # which names its folder
                raise
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"cannot load {lora_request.name!r}: {error}") from None
            self._remember(id_, _Entry(adapter, lora_request.path, is_from_memory))
            return adapter

    def remove(self, lora_id: Any) -> bool:
        self._require_usable()
        id_ = check.integer("lora_id", lora_id, 1)
        with self._turn(id_), self._lock:
            return self._entries.pop(id_, None) is not None

    def ids(self) -> set[int]:
        self._require_usable()
        with self._lock:
            return set(self._entries)

    def attach(self, requests: list[Request], given: Any) -> list[Request]:
        """`given` is one `LoRARequest`, or one or None for each request. Each is loaded once."""
        each = given if isinstance(given, list | tuple) else [given] * len(requests)
        if len(each) != len(requests):
            raise InvalidArgumentError(f"{len(each)} lora_request for {len(requests)} prompts")
        checked = {id(x): self.check(x) for x in each if x is not None}
        loaded: dict[tuple[int, str, bool], LoadedAdapter] = {}

        def with_own(request: Request, own: LoRARequest) -> Request:
            if (key := (own.lora_int_id, own.path, own.load_inplace)) not in loaded:
                loaded[key] = self.load(own)
            return request.with_adapter(loaded[key], own)

        pairs = zip(requests, each, strict=True)
        return [x if own is None else with_own(x, checked[id(own)]) for x, own in pairs]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._entries.clear()

    def _turn(self, id_: int) -> Any:
        with self._lock:
            return self._turns.setdefault(id_, threading.Lock())

    def _remember(self, id_: int, entry: _Entry) -> None:
        limit = self._max_entries
        with self._lock:
            self._require_usable()
            others = {key for key, x in self._entries.items() if x.is_from_memory} - {id_}
            if entry.is_from_memory and len(others) >= limit:
                raise InvalidArgumentError(
                    f"the engine already keeps {limit} adapters from memory, which it could not "
                    "read again. Reuse an id, call remove_lora, or raise max_cpu_loras"
                )
            self._entries[id_] = entry
            self._entries.move_to_end(id_)
            if len(self._entries) > limit:
                del self._entries[next(k for k, x in self._entries.items() if not x.is_from_memory)]

    def _require_usable(self) -> SlotLimits:
        if self._is_closed:
            raise EngineClosedError("the engine is closed")
        if self._limits is None:
            raise InvalidArgumentError("LoRA adapters need an engine started with enable_lora=True")
        return self._limits
