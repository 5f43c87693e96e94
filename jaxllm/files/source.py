"""Named tensors from anywhere, checked against a model before a value is read."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.files.naming import HEAD, Naming
from jaxllm.files.quantization.unquantized import UNQUANTIZED
from jaxllm.files.storage.stamps import Stamps, changed_file
from jaxllm.files.tensors import (
    ALL_ROWS,
    FLOAT_TYPES,
    StoredTensor,
    is_float,
    some_of,
)
from jaxllm.layers.quantized.rounding import can_round

# After a matrix's path, they name an adapter's arrays in an update, with the scale in the second.
FACTORS = (".lora.a", ".lora.b", ".lora.magnitude")

_TABLE_TYPES = tuple(map(np.dtype, (np.int32, np.int64)))


class TensorSource:
    """Checked `tensors` by plain name: whole parameters, or single experts' matrices."""

    def __init__(
        self,
        stored: Iterable[StoredTensor],
        naming: Naming,
        stamps: Stamps | None = None,
        quantizes: bool = True,
    ) -> None:
        """`stamps` is None for a caller's arrays, which cannot be read again later.

        With `quantizes`, floats may stand in for a matrix's codes and scales.
        """
        self._naming, self.is_rereadable = naming, stamps is not None
        self._error = CheckpointError if self.is_rereadable else InvalidArgumentError
        self.stamps = stamps or {}
        self._parts: tuple[TensorSource, ...] = ()
        self.tensors: dict[str, StoredTensor] = {}
        stored = self._with_parts_joined(list(stored))
        # They have no place to be written to, until they are merged into their matrices.
        self.factors = {x.name: x for x in stored if x.name.endswith(FACTORS)}
        wholes = (x for x in stored if x.name not in self.factors)
        self._index(wholes, quantizes and bool(naming.unquantized))
        # Tensors that the config ties together, and that came under both names.
        self.tied_pairs: list[tuple[StoredTensor, StoredTensor]] = []
        for second, original in naming.tied.items():
            if tensor := self.tensors.pop(second, None):
                if original in self.tensors:
                    self.tied_pairs.append((tensor, self.tensors[original]))
                self.tensors.setdefault(original, tensor)
        # What to write to each place. A tensor that is to be quantized has several places.
        self.writes = self.tensors
        if unquantized := [name for name in self.tensors if name in naming.unquantized]:
            self._plan_quantizing(unquantized)
        for name, pieces in naming.pieces_of.items():
            if name in self.writes and (found := self.writes.keys() & pieces):
                raise self._error(f"the input has both {name!r} and {some_of(found)}")
        if self.factors:
            self.tensors = self.tensors | self.factors

    @property
    def parts(self) -> "tuple[TensorSource, ...]":
        """Each stays readable while its own files are unchanged."""
        return self._parts or (self,)

    def joined(self, other: "TensorSource") -> "TensorSource":
        """Both are in files, and no tensor is in both."""
        both = copy.copy(self)
        both.tensors, both.stamps = self.tensors | other.tensors, {**self.stamps, **other.stamps}
        both.writes = self.writes | other.writes
        both.tied_pairs, both._parts = self.tied_pairs + other.tied_pairs, (self, other)
        return both

    def require_all(self, of_draft: bool = False) -> None:
        """Of the language model's tensors, or of the draft's."""
        naming = self._naming
        if missing := self._missing_units(of_draft):
            hint = ""
            if all(name.startswith(HEAD) for name in missing):
                hint = ". If its embedding is its head too, load it with "
                hint += "hf_overrides={'tie_word_embeddings': True}"
            raise self._error(f"the checkpoint lacks {some_of(naming.summarise(missing))}{hint}")

    def require_scales(self) -> None:
        """In a whole model, codes that come without their scales must be in another format."""
        naming, given = self._naming, set(map(self._naming.parameter_of, self.tensors))
        for codes in given & naming.companions.keys():
            if missing := set(naming.companions[codes]) - given:
                hint = naming.format_hint(codes)
                raise self._error(f"the update has {codes!r} without {some_of(missing)}{hint}")

    def check_ties(self, are_equal: Callable[[StoredTensor, StoredTensor], bool]) -> None:
        for second, original in self.tied_pairs:
            if not are_equal(second, original):
                raise self._error(
                    f"the config ties {second.name!r} to {original.name!r}, but they differ. To "
                    "use both, load with hf_overrides={'tie_word_embeddings': False}"
                )

    def changed_file(self) -> Path | None:
        """A file that no longer holds what it held at first, if there is one."""
        return changed_file(self.stamps)

    def fingerprint(self) -> str:
        """A hash of samples of the files, which is the same for copies of them."""
        stamps = sorted((stamp[0], stamp[2]) for stamp in self.stamps.values() if stamp)
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]

    def _with_parts_joined(self, stored: list[StoredTensor]) -> list[StoredTensor]:
        """Gives a tower's tensors their published form, if transformers' model has another."""
        by_name = {x.name: x for x in stored} if self._naming.held_as else {}
        joined, taken = [], set[str]()
        for name, names in self._naming.held_as.items():
            if not (parts := [by_name[x] for x in names if x in by_name]):
                continue
            if len(parts) < len(names) or len({(x.shape, x.dtype) for x in parts}) > 1:
                raise self._error(
                    f"{some_of(names)} must come together and be alike, since they are the rows "
                    f"of one tensor{self._naming.hint_for(name)}"
                )
            joined.append(_concatenated(name, parts))
            taken.update(names)
        return [x for x in stored if x.name not in taken] + joined

    def _missing_units(self, of_draft: bool) -> set[str]:
        naming = self._naming
        missing = naming.units(naming.parameters(of_draft)) - naming.units(self.writes)
        if missing and any(tensor.unquantized for tensor in self.writes.values()):
            return missing - naming.calibrated_units()
        return missing

    def _plan_quantizing(self, names: list[str]) -> None:
        naming, folded = self._naming, dict[bool, str]()
        self.writes = {k: x for k, x in self.tensors.items() if k not in naming.unquantized}
        for name in names:
            whole = naming.unquantized[name]
            tensor = replace(self.tensors[name], unquantized=whole)
            if not can_round(whole.format):
                raise self._error(
                    f"tensor {tensor.name!r} is {tensor.dtype}, but that module is in "
                    f"{whole.format.title}, which jaxllm cannot quantize to. Give it in that format"
                )
            if both := [x for x in whole.names if x in self.writes]:
                raise self._error(
                    f"{tensor.name!r} is {tensor.dtype} and so is to be quantized, but the input "
                    f"also has {some_of(both)}{naming.format_hint(both[0])}"
                )
            self.writes |= dict.fromkeys(whole.names, tensor)
            if whole.format.title == "AWQ":
                folded.setdefault(naming.is_draft(name), tensor.name)
        for of_draft, name in folded.items():
            if missing := self._missing_units(of_draft):
                raise self._error(
                    f"{name!r} is unquantized, but AWQ folds scales into the tensors around a "
                    "matrix, so such an update must hold the whole model. It lacks "
                    + some_of(naming.summarise(missing))
                )

    def _index(self, stored: Iterable[StoredTensor], quantizes: bool) -> None:
        naming = self._naming
        named = [(name, x) for x in stored if (name := naming.plain_name(x.name)) is not None]
        if quantizes:
            named = [(self._name_if_unquantized(name, x), x) for name, x in named]
        for name, tensor in named:
            if name in naming.constants:
                self._check_constant(name, tensor)
        named = [
            (name, x) for name, x in named if name not in naming.constants or naming.field_of(name)
        ]
        if unexpected := [(name, x) for name, x in named if naming.shape_of(name) is None]:
            name, first = unexpected[0]
            raise self._error(
                f"{first.origin} holds {some_of(x.name for _, x in unexpected)}, which the config "
                f"has no place for{naming.hint_for(name)}"
            )
        for name, tensor in named:
            field = naming.field_of(name)
            if not field and naming.is_draft(name) and _is_table(naming.shapes.get(name)):
                tensor = self._as_table(tensor)
            elif not _has_dtype(tensor, (field.dtype,) if field else FLOAT_TYPES):
                hint = naming.format_hint(name) or ", since the model does not have it quantized"
                raise self._error(
                    f"tensor {tensor.name!r} is {tensor.dtype}, but must be "
                    f"{field.dtype if field else 'a float of 16 bits or more'}{hint}"
                )
            if tensor.shape != naming.shape_of(name):
                raise self._error(
                    f"tensor {tensor.name!r} has shape {tensor.shape}, but the config implies "
                    f"{naming.shape_of(name)}"
                )
            if other := self.tensors.get(name):
                places = " and ".join(dict.fromkeys([other.origin, tensor.origin]))
                raise self._error(
                    f"tensor {name.removesuffix(UNQUANTIZED)!r} comes twice, in {places}"
                )
            self.tensors[name] = tensor

    def _name_if_unquantized(self, name: str, tensor: StoredTensor) -> str:
        is_unquantized = is_float(tensor) and self._naming.shape_of(name + UNQUANTIZED)
        return name + UNQUANTIZED if is_unquantized else name

    def _as_table(self, tensor: StoredTensor) -> StoredTensor:
        """torch saves token ids in 64 bits."""
        if not _has_dtype(tensor, _TABLE_TYPES):
            raise self._error(f"tensor {tensor.name!r} is {tensor.dtype}, but must hold integers")
        narrow = _TABLE_TYPES[0]
        return replace(tensor, dtype=narrow, read=lambda rows: tensor.read(rows).astype(narrow))

    def _check_constant(self, name: str, tensor: StoredTensor) -> None:
        value = self._naming.constants[name]
        is_readable = tensor.shape == value.shape and isinstance(tensor.dtype, np.dtype)
        if not (is_readable and np.array_equal(tensor.read(ALL_ROWS), value)):
            rule = f"It must be {value.tolist() if value.any() else 'zero'}"
            if name.endswith("g_idx"):
                rule = "Groups must be of equal size, and an update must keep their columns"
            raise self._error(f"tensor {tensor.name!r} is not what the model was built for. {rule}")


def _concatenated(name: str, parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    if len(parts) == 1 or not first.shape:
        return replace(first, name=name)

    def read(_rows: slice) -> np.ndarray:
        return np.concatenate([np.asarray(part.read(ALL_ROWS)) for part in parts])

    shape = len(parts) * first.shape[0], *first.shape[1:]
    return StoredTensor(name, shape, first.dtype, read, first.origin, reads_in_parts=False)


def _has_dtype(tensor: StoredTensor, dtypes: tuple[np.dtype, ...]) -> bool:
    return isinstance(tensor.dtype, np.dtype) and tensor.dtype in dtypes


def _is_table(spec: jax.ShapeDtypeStruct | None) -> bool:
    return spec is not None and spec.dtype in _TABLE_TYPES
