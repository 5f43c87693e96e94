"""Which files still hold the current values of which weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource


@dataclass
class Backup:
    source: TensorSource
    units: set[str]  # those whose current values it has, while its files are unchanged


class Backups:
    """Any file may change at any time, so each question looks at the disk again."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._all: list[Backup] = []

    def __iter__(self) -> Iterator[Backup]:
        """The oldest comes first."""
        return iter(self._all)

    def add(self, source: TensorSource) -> None:
        self._all = [backup for backup in self._all if backup.units]
        if source.is_rereadable:
            self._all += [Backup(x, self._naming.units(x.writes)) for x in source.parts]

    def outdate(self, units: set[str]) -> None:
        for backup in self._all:
            backup.units -= units

    def drop_changed(self) -> None:
        self._all = self._unchanged()

    def clear(self) -> None:
        self._all = []

    def readable_units(self) -> set[str]:
        return set[str]().union(*(backup.units for backup in self._unchanged()))

    def changed_file(self, units: set[str]) -> Path | None:
        """One that held some of `units`."""
        holders = (backup for backup in self._all if not backup.units.isdisjoint(units))
        return next(filter(None, (backup.source.changed_file() for backup in holders)), None)

    def _unchanged(self) -> list[Backup]:
        return [backup for backup in self._all if not backup.source.changed_file()]
