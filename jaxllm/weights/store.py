"""Knows where each weight's current value is: on the device, on the host, on disk, or nowhere."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm._reporting import logger
from jaxllm.errors import CheckpointError, WeightsMissingError
from jaxllm.files.source import TensorSource
from jaxllm.files.tensors import StoredTensor, some_of
from jaxllm.media.processor import Modality
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.hosts.team import Team
from jaxllm.runtime.memory import moves, pinned
from jaxllm.runtime.memory.host_memory import release_host_memory
from jaxllm.weights.backups import Backups
from jaxllm.weights.loader import WeightLoader


class WeightStore:
    """Arrays are by their index in the layout. Validity is by unit, as `Naming` defines it.

    The units of a draft and of towers are optional: text runs without them, and none counts as
    missing.
    """

    def __init__(
        self, loader: WeightLoader, source: TensorSource, team: Team, show_progress: bool
    ) -> None:
        """Each process of the team has a store for its own devices."""
        self._team = team
        self.loader, self._naming, self._show_progress = loader, loader.naming, show_progress
        self._shapes = loader.layout.shapes
        self._units_in: list[set[str]] = [set() for _ in self._shapes]
        for name in self._naming.shapes:
            self._units_in[loader.array_index(name)] |= self._naming.units([name])
        self.on_device: list[Any] = [None] * len(self._shapes)
        self._on_host: list[Any] = [None] * len(self._shapes)
        # An outdated host copy is kept too, since its pinned memory serves the next sleep.
        self._current_on_host: set[int] = set()
        self._absent = self._naming.units(self._naming.shapes)  # in no array
        self._never_updated = set(self._absent)
        draft = self._naming.parameters(of_draft=True)
        self._of_draft = self._naming.units(draft)
        self._optional = self._of_draft.union(*self._naming.towers.values())
        self._draft_arrays, self._had_draft = set(map(loader.array_index, draft)), True
        self._backups = Backups(self._naming)
        self.require_same_files(source)
        self._backups.add(source)
        self.first_fingerprint = source.fingerprint()

    @property
    def first_source(self) -> TensorSource:
        """Of the language model. Only until an update or a save."""
        return next(iter(self._backups)).source

    def require_same_files(self, source: TensorSource) -> None:
        """Hosts that read different weights would agree on nonsense."""
        sample = {"the hash of a sample of the files": source.fingerprint()}
        if difference := self._team.differences("files", sample):
            raise CheckpointError(f"the processes have different weights: {difference}")

    def absent_names(self, with_draft: bool = False) -> list[str]:
        """`with_draft` adds all optional parts."""
        return self._naming.summarise(self._absent if with_draft else self._absent - self._optional)

    @property
    def is_complete(self) -> bool:
        return self._absent <= self._optional

    @property
    def has_draft(self) -> bool:
        """Whether the proposer has all of its weights."""
        return self._absent.isdisjoint(self._of_draft)

    def tower_obstacle(self, modality: Modality) -> str | None:
        """For an engine whose weights are awake: why one of its towers cannot run."""
        absent = self._absent.intersection(self._naming.towers[modality])
        return f"the {modality} tower cannot run: {self._missing(absent)}" if absent else None

    def report_draft(self) -> None:
        """For an engine whose weights are awake. Logs each loss and return of the draft once."""
        if not self.is_complete or self.has_draft == self._had_draft:
            return
        self._had_draft = self.has_draft
        if self.has_draft:
            logger.warning("speculative decoding is back on, since the draft is whole again")
        else:
            lack = self._missing(self._absent & self._of_draft)
            logger.warning("speculative decoding is off: %s", lack)

    def lost_units(self) -> set[str]:
        """The units that are neither in memory nor in an unchanged file."""
        return self._absent - self._optional - self._backups.readable_units()

    def require_complete(self) -> None:
        if not self.is_complete:
            raise self._missing(self._absent - self._optional)

    def bytes_to_offload(self) -> int:
        """The host memory that `copy_to_host` would newly take."""
        return self._new_host_bytes(self._unsaved())

    def bytes_to_load(self) -> int:
        """The memory of one device that `loading` would newly take."""
        pairs = zip(self._shapes, self.on_device, strict=True)
        return total_bytes([shape for shape, array in pairs if array is None])

    def copy_to_host(self, meanwhile: Callable[[], None] = lambda: None) -> int:
        """Returns the bytes copied. The copy is kept, so they are 0 until the weights change.

        `meanwhile` runs once all that is left is to wait for transfers that need no new memory.
        """
        need_memory = [
            index
            for index in self._unsaved()
            if self._on_host[index] is None or not pinned.can_pin(self.on_device[index])
        ]
        return self._copy_to_host(need_memory) + self._copy_to_host(self._unsaved(), meanwhile)

    @property
    def has_updates(self) -> bool:
        return not all(units <= self._never_updated for units in self._units_in)

    def check_reloadable(self, everything: bool) -> None:
        """Refuses to lose weights that no trainer has given; with `everything`, any weights."""
        safe = self._absent | self._backups.readable_units()
        safe |= set() if everything else self._optional
        if file := self._backups.changed_file(self._never_updated - safe):
            raise WeightsMissingError(
                f"{_changed(file)}, so level 2 would lose the weights. Sleep at level 1, or call "
                "save_checkpoint first"
            )
        if everything and not all(units <= safe for units in self._units_in):
            raise WeightsMissingError("level 2 would lose an update")

    def arrays_in_files(self, keeps_updates: bool) -> set[int]:
        """The arrays that can be dropped now, and read again."""
        safe = self._absent | self._backups.readable_units()
        safe = safe & self._never_updated if keeps_updates else safe
        return {index for index, units in enumerate(self._units_in) if units <= safe}

    def forget_files(self) -> None:
        self._backups.clear()

    def unload(self, dispensable: Collection[int]) -> None:
        """Frees these arrays, and those that the host has. The rest stay on the device."""
        for index in self._current_on_host.union(dispensable):
            self._unload(index)

    def drop_host_copy(self) -> None:
        for index in self._current_on_host:
            if self.on_device[index] is None:
                self._absent |= self._units_in[index]
        moves.delete_arrays(self._on_host)
        self._on_host, self._current_on_host = [None] * len(self._shapes), set()

    @contextmanager
    def loading(self) -> Iterator[int]:
        """Brings all that it can to the device, and yields the bytes while they are on their way.

        If it fails, or the `with` block does, the weights are where they were.
        """
        absent, new = set(self._absent), [i for i, x in enumerate(self.on_device) if x is None]
        try:
            with self._team.together("waking"):
                moved = self._start_restore(new)
                read, units = self._reload(self.on_device, absent)
                self._fill_draft(self._draft_arrays)
                yield moved + read
                for array in filter(lambda x: x is not None, self.on_device):
                    array.block_until_ready()
        except BaseException:
            self._forget_failed()
            for index in new:
                self._unload(index)
            raise
        self._absent -= units
        self._current_on_host -= {i for i, own in enumerate(self._units_in) if own & units}
        # Only one host's file may have changed.
        for names in self._team.gather("absent weights", self.absent_names(with_draft=True)):
            self._absent |= self._naming.units(names)

    def update(self, source: TensorSource, uses_host: bool) -> None:
        """Call `check_update` first. If it fails, all that it was to supply counts as missing."""
        units, by_array = self._naming.units(source.writes), self.loader.by_array(source.writes)
        self.forget(units)
        try:
            with self._team.together("updating"):
                for index in self._bound_for_host(by_array) if uses_host else []:
                    self._write([index], by_array.pop(index))
                    self._copy_to_host([index])
                    self._unload(index)
                rest = {name: x for own in by_array.values() for name, x in own.items()}
                self._write([*by_array], rest)
                if file := source.changed_file():
                    raise WeightsMissingError(
                        f"{file} changed while it was read; repeat the update"
                    )
        except BaseException:
            self._forget_failed()
            self._absent |= units
            raise
        self._backups.add(source)

    def forget(self, units: set[str]) -> None:
        """They count as missing until an update supplies them, whatever the files hold."""
        self._backups.outdate(units)
        self._never_updated -= units
        self._absent |= units

    def check_update(self, source: TensorSource, uses_host: bool) -> None:
        source.check_ties(self.loader.are_equal)
        to_host = self._bound_for_host(self.loader.by_array(source.writes)) if uses_host else []
        needed = self._new_host_bytes(to_host)
        advice = '. After wake_up(["weights"]) it needs none'
        moves.require_host_memory(needed, "updating a sleeping engine from the host", advice)

    def logical_tensors(self) -> list[StoredTensor]:
        """Without optional parts that have lost a tensor. Each is fetched when it is read."""
        if lost := self.lost_units():
            raise self._missing(lost)
        naming, lost = self._naming, self._absent - self._backups.readable_units()
        parts = naming.parameters(of_draft=True), *naming.towers.values()
        left_out = {name for part in parts if lost & naming.units(part) for name in part}
        return [
            StoredTensor(name, spec.shape, spec.dtype, partial(self._read, name), "engine", False)
            for name, spec in naming.shapes.items()
            if name not in left_out
        ]

    def read_parts(self, name: str) -> list[np.ndarray]:
        """This process's parts of a logical tensor, from wherever they are."""
        index, arrays = self.loader.array_index(name), list(self.on_device)
        if arrays[index] is None and index in self._current_on_host:
            [arrays[index]] = moves.start_copy_to_device([self._on_host[index]])
        if wanted := self._naming.units([name]) & self._absent:
            is_shared = arrays[index] is not None and arrays[index] is self.on_device[index]
            if is_shared:  # writing donates it
                devices = self.loader.devices
                arrays[index] = devices.stack([x.copy() for x in devices.unstack(arrays[index])])
            if lost := wanted - self._reload(arrays, wanted)[1]:
                raise self._missing(lost)
        return list(map(np.asarray, moves.copy_to_host(self.loader.read(arrays[index], name))))

    def add_saved(self, source: TensorSource) -> None:
        self._backups.drop_changed()
        self._backups.add(source)

    def _new_host_bytes(self, indices: list[int]) -> int:
        shapes = [self._shapes[index] for index in indices if self._on_host[index] is None]
        return total_bytes(shapes) * len(self.loader.devices.local)

    def _unsaved(self) -> list[int]:
        held = (index for index, array in enumerate(self.on_device) if array is not None)
        return [index for index in held if index not in self._current_on_host]

    def _copy_to_host(
        self, indices: list[int], meanwhile: Callable[[], None] = lambda: None
    ) -> int:
        arrays = [self.on_device[index] for index in indices]
        copies = moves.copy_to_host(arrays, [self._on_host[index] for index in indices], meanwhile)
        for index, copy in zip(indices, copies, strict=True):
            self._on_host[index] = copy
        self._current_on_host.update(indices)
        return moves.local_bytes(copies)

    def _start_restore(self, indices: list[int]) -> int:
        wanted = [i for i in indices if i in self._current_on_host and self.on_device[i] is None]
        copies = moves.start_copy_to_device(pinned.new_view(self._on_host[i]) for i in wanted)
        for index, copy in zip(wanted, copies, strict=True):
            self.on_device[index] = copy
        return moves.local_bytes(copies)

    def _unload(self, index: int) -> None:
        moves.delete_arrays(self.on_device[index])
        self.on_device[index] = None
        if index not in self._current_on_host:
            self._absent |= self._units_in[index]

    def _reload(self, arrays: list[Any], wanted: set[str]) -> tuple[int, set[str]]:
        """Writes what the backups have of `wanted`. Returns the bytes and the units."""
        num_bytes, found = 0, set[str]()
        for backup in self._backups:
            useful = (wanted - found) & backup.units
            if not useful or backup.source.changed_file():
                continue
            tensors = {}
            for name, tensor in backup.source.writes.items():
                units = self._naming.units([name])
                # Stacked experts are written whole, and must not cover one that is current.
                if not units.isdisjoint(useful) and units <= self._absent:
                    tensors[name] = tensor
            show_progress = self._show_progress and arrays is self.on_device
            try:
                num_bytes += self.loader.write(arrays, tensors, show_progress)
                if file := backup.source.changed_file():
                    raise WeightsMissingError(f"{file} changed while it was read")
            except (CheckpointError, WeightsMissingError) as error:
                if not useful <= self._optional:
                    raise
                part = "the draft" if useful <= self._of_draft else "a tower"
                logger.warning("%s could not be read: %s", part, error)
                continue
            found |= self._naming.units(tensors) & backup.units
            release_host_memory()  # the readers' buffers
        return num_bytes, found

    def _write(self, indices: list[int], tensors: Mapping[str, StoredTensor]) -> None:
        units = self._naming.units(tensors)
        # What is replaced whole need not come back from the host.
        self._start_restore([index for index in indices if not self._units_in[index] <= units])
        # Once one expert is current, its neighbours can no longer be read from a stacked tensor.
        neighbours = self._naming.units(set(map(self._naming.parameter_of, tensors))) - units
        _, reloaded = self._reload(self.on_device, neighbours & self._absent)
        self._current_on_host.difference_update(indices)
        self.loader.write(self.on_device, tensors)
        self._absent -= units | reloaded

    def _forget_failed(self) -> None:
        """A write that fails may take its donated array with it."""
        for index, array in enumerate(self.on_device):
            try:
                if array is not None:
                    array.block_until_ready()
            except RuntimeError:
                self._unload(index)
                with suppress(RuntimeError):  # the first failure is the one to report
                    self._fill_draft(self._draft_arrays & {index})

    def _fill_draft(self, indices: set[int]) -> None:
        """Every program takes every array, even of a draft that is not used."""
        for index in sorted(indices):
            if self.on_device[index] is None:
                self.on_device[index] = self.loader.zeros(index)

    def _bound_for_host(self, by_array: dict[int, dict[str, StoredTensor]]) -> list[int]:
        """A sleeping engine leaves the device alone, unless the values are there already."""
        return [
            index
            for index, tensors in by_array.items()
            if self.on_device[index] is None and not any(x.on_device for x in tensors.values())
        ]

    def _read(self, name: str, _rows: slice) -> np.ndarray:
        others = self._team.ask("read_parts", name)
        try:
            parts = self.read_parts(name)
        finally:
            theirs = others()
        return self.loader.join(name, [part for own in (parts, *theirs) for part in own])

    def _missing(self, units: set[str]) -> WeightsMissingError:
        file = self._backups.changed_file(units)
        cause = "They came from an update that failed, or that level 2 sleep dropped"
        if units <= self._optional & self._never_updated:
            cause = "The checkpoint does not have them"
        return WeightsMissingError(
            f"the engine lacks {some_of(self._naming.summarise(units))}. "
            f"{_changed(file) if file else cause}; supply them with update_weights"
        )


def _changed(file: Path) -> str:
    return f"{file} was changed or removed after it was loaded"
