"""Merges an update's adapter into the weights as they were without any adapter.

An adapter therefore replaces the one before it, and a failed update can be repeated.
"""

from collections.abc import Callable
from dataclasses import replace

from jaxllm.errors import InvalidArgumentError, WeightsMissingError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.adapters.merging import (
    Changes,
    Rounding,
    changes_from,
    quantized_error,
    read_changes,
)
from jaxllm.files.adapters.origins import ADAPTER_FILES, Origin
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.files.storage.stamps import Stamps, changed_file
from jaxllm.files.tensors import ALL_ROWS, StoredTensor, array_tensor, some_of
from jaxllm.runtime.memory.moves import require_host_memory

_ADVICE = "Give update_weights the path of the base's checkpoint first"


def adapter_update(source: Origin | Adapter, naming: Naming) -> TensorSource:
    """It has `factors`, so `MergeBase.merge` must see it before it is written."""
    changes = read_changes(source, naming)
    if quantized := [path for path in changes.matrices if naming.targets[path].is_quantized]:
        raise quantized_error(quantized)
    if changes.unties:
        raise InvalidArgumentError(
            "the adapter changes the embedding and the head differently, but this model ties "
            "them. Give it as a lora_request, or load its folder with LLM"
        )
    stamps = source.stamps if isinstance(source, Origin) else None
    return TensorSource(changes.as_tensors(), naming, stamps)


class MergeBase:
    """The base is read from its files. Where none has it, a copy is kept on the host."""

    def __init__(
        self,
        first: TensorSource,
        naming: Naming,
        current: Callable[[], list[StoredTensor]] | None,
        is_invariant: bool,
    ) -> None:
        """`first` may be an adapter's folder. `current` reads the engine, if this process can."""
        self._naming, self._current = naming, current
        self._rounding = Rounding(naming.dtype, is_invariant)
        self._sources = dict.fromkeys(first.writes, first)  # by plain name
        self._copies: dict[str, StoredTensor] = {}
        self._adapted = {name for name, tensor in first.writes.items() if tensor.unmerged}

    def merge(self, update: TensorSource) -> TensorSource:
        """The tensors to write: with this adapter, and without what an earlier one changed."""
        naming, changes = self._naming, changes_from(update.tensors, self._naming)
        self._forget_changed_files(changes)
        if lacking := changes.lacking(self._base(), naming):
            self._copy({path if path in naming.shapes else f"{path}.weight" for path in lacking})
        base = self._base()
        restored = (x for x in self._adapted if naming.parameter_of(x) not in changes.wholes)
        changed = {name: base[name] for name in restored}
        changed |= changes.apply(base, naming, self._rounding)
        tensors = [replace(tensor, name=name) for name, tensor in sorted(changed.items())]
        read = changed.keys() - changes.wholes.keys()
        if not (update.is_rereadable and read.isdisjoint(self._copies)):
            return TensorSource(tensors, naming)
        stamps = dict(update.stamps)
        for source in {self._sources[name] for name in read}:
            stamps |= _base_stamps(source)
        return TensorSource(tensors, naming, stamps)

    def note(self, update: TensorSource, written: TensorSource) -> None:
        """Before the write, which may fail halfway. `written` is `update`, or its merge."""
        if update.factors:
            self._adapted |= written.writes.keys() & (self._sources.keys() | self._copies.keys())
            if update.is_rereadable:  # even its whole tensors last only until the next adapter
                return
        for name in update.writes:
            self._forget(name)
        if update.is_rereadable:
            self._sources |= dict.fromkeys(update.writes, update)

    def _base(self) -> dict[str, StoredTensor]:
        stored = ((name, source.writes[name]) for name, source in self._sources.items())
        return {name: tensor.unmerged or tensor for name, tensor in stored} | self._copies

    def _forget(self, name: str) -> None:
        naming = self._naming
        for same in (name, naming.parameter_of(name), *naming.pieces_of.get(name, ())):
            self._sources.pop(same, None)
            self._copies.pop(same, None)
            self._adapted.discard(same)

    def _forget_changed_files(self, changes: Changes) -> None:
        for source in set(self._sources.values()):
            if file := changed_file(_base_stamps(source)):
                own = {name for name, x in self._sources.items() if x is source}
                if not self._adapted.isdisjoint(own - changes.wholes.keys()):
                    raise WeightsMissingError(
                        f"{file} was changed or removed, so the adapter that was merged before "
                        f"cannot be taken out again. {_ADVICE}"
                    )
                for name in own:
                    self._forget(name)

    def _copy(self, parameters: set[str]) -> None:
        if not (
            self._current and parameters.isdisjoint(map(self._naming.parameter_of, self._adapted))
        ):
            raise InvalidArgumentError(
                f"no file holds {some_of(parameters)} without an adapter. {_ADVICE}"
            )
        tensors = [tensor for tensor in self._current() if tensor.name in parameters]
        needed = sum(tensor.num_bytes for tensor in tensors)
        require_host_memory(needed, "merging into weights that no file holds", f". {_ADVICE}")
        for tensor in tensors:
            values = tensor.read(ALL_ROWS).copy()  # on a CPU it may be the engine's own memory
            self._forget(tensor.name)
            self._copies[tensor.name] = array_tensor(tensor.name, values, tensor.origin)


def _base_stamps(source: TensorSource) -> Stamps:
    return {path: x for path, x in source.stamps.items() if path.name not in ADAPTER_FILES}
