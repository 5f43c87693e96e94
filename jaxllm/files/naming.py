"""From the name that a checkpoint gives a tensor to its place among a model's parameters."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxllm.files.adapters.targets import find_targets
from jaxllm.files.quantization.unquantized import UNQUANTIZED, unquantized_tensors
from jaxllm.layers.experts import Piece
from jaxllm.layers.quantized.formats import UNUSED_ROLE, QuantTensor
from jaxllm.layers.quantized.rounding import can_round
from jaxllm.media.processor import Modality
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import expert_layers, named_shapes, quantized_formats
from jaxllm.models.towers.tower import Tower, TowerSpec

HEAD = "lm_head."
KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")

# Applied in turn. Multimodal wrappers nest the language model in one of the first three ways.
_RENAMED_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
    "backbone.": "model.",
}
# A table that follows from the config, and scales for attention that computes in FP8.
_UNUSED_SUFFIXES = (".rotary_emb.inv_freq", ".q_scale", ".prob_scale")
_UNUSED_IN_TOWERS = (".inv_freq", ".position_ids", ".num_batches_tracked")
_KV_SCALE_OWNER = re.compile(r"\.(?:[kv]_proj|attn)(?=\.(?:k|v|kv)_scale$)")
_KV_OUTPUT_SCALE = re.compile(r"\.([kv])_proj\.output_scale$")


class DraftNaming(NamedTuple):
    """The tensors of a proposer."""

    prefix: str  # of the names that the model and its updates give them, with the dot
    plain_name: Callable[[str], str | None]  # to a path within the proposer; it can be pickled
    tied: Mapping[str, str]  # by such paths
    subfolder: str | None = None  # in a saved checkpoint; None if they are among the target's
    root: str = ""  # the start of every path, which is left out there


class Naming:
    """A *unit* is the least that can be supplied alone: a parameter, or one expert's matrix."""

    def __init__(
        self,
        model: CausalLM,
        skipped: tuple[str, ...],
        constants: Mapping[str, np.ndarray],
        zero_offset: int = 0,
        draft: DraftNaming | None = None,
        towers: Iterable[tuple[TowerSpec, Tower]] = (),
    ) -> None:
        """`constants` are tensors that may hold only one value. Most are no parameters."""
        self.constants, self.zero_offset, self.draft = constants, zero_offset, draft
        self.fields: dict[str, QuantTensor] = {}  # by the name of a quantized parameter
        self._formats = dict(quantized_formats(model))
        self.companions: dict[str, list[str]] = {}  # for codes, the tensors that must come too
        for prefix, format_ in quantized_formats(model):
            own = {f"{prefix}.{field.name}": field for field in format_.fields}
            self.fields |= own
            self.companions[next(iter(own))] = [k for k, x in own.items() if x.role != UNUSED_ROLE]
        self.shapes, self.tied = named_shapes(model), model.tied_weights()
        self._tower_specs: list[TowerSpec] = []
        self.towers: dict[Modality, list[str]] = {}  # parameters, as transformers names them
        self.gains: set[str] = set()  # of towers; they are ones if a checkpoint leaves them out
        self.held_as: dict[str, tuple[str, ...]] = {}  # a tower's tensor, to its parts in memory
        self._held_by: dict[str, TowerSpec] = {}
        for spec, tower in towers:
            shapes = {spec.name_of(path): x for path, x in named_shapes(tower).items()}
            self._tower_specs.append(spec)
            self.towers[spec.modality] = list(shapes)
            self.shapes |= shapes
            self.gains.update(name for name in shapes if name.endswith(spec.gains))
            if spec.held_as:
                own_names = {name: x for name in shapes if (x := spec.held_as(name))}
                self.held_as |= own_names
                self._held_by |= {x: spec for names in own_names.values() for x in names}
        self._tower_prefixes = tuple(x for spec in self._tower_specs for x in spec.prefixes)
        if draft:
            self.tied |= {draft.prefix + a: draft.prefix + b for a, b in draft.tied.items()}
        self.dtype, self.targets = model.dtype, find_targets(model)
        self.embedding = f"model.{model.model.embedding_name}"
        self.unquantized = dict(unquantized_tensors(model)) if self.fields else {}
        for pair in list(self.tied.items()):
            second, original = (f"{x.rpartition('.')[0]}.weight{UNQUANTIZED}" for x in pair)
            if original in self.unquantized:
                self.tied[second] = original
        self._skipped = skipped + model.model.unused_tensors()
        self.pieces: dict[str, Piece] = {}
        self.pieces_of: dict[str, list[str]] = {}
        for prefix, layer in expert_layers(model).items():
            for name, piece in layer.pieces():
                parameter = f"{prefix}.{piece.parameter}"
                self.pieces[f"{prefix}.{name}"] = piece._replace(parameter=parameter)
                self.pieces_of.setdefault(parameter, []).append(f"{prefix}.{name}")

    def plain_name(self, stored_name: str) -> str | None:
        """The name without a wrapper's prefix, or None for a tensor that is to be skipped."""
        if stored_name in self._held_by:
            return stored_name
        if (spec := self._tower_of(stored_name)) and (path := spec.path_of(stored_name)):
            is_unused = path.startswith(spec.unused) or path.endswith(_UNUSED_IN_TOWERS)
            return None if is_unused else spec.name_of(path)
        name = without_wrapper(stored_name).replace(".moe.experts.", ".experts.")  # some Gemma 4s
        if name.endswith("_scale"):
            name = _KV_SCALE_OWNER.sub("", _KV_OUTPUT_SCALE.sub(r".\1_scale", name))
        if name.endswith(_UNUSED_SUFFIXES):
            return None
        if self.draft and name.startswith(prefix := self.draft.prefix):
            own = self.draft.plain_name(name.removeprefix(prefix))
            return own and prefix + own
        return None if name.startswith(self._skipped) else name

    def is_draft(self, name: str) -> bool:
        """`name` is plain. The language model runs without such tensors."""
        return self.draft is not None and name.startswith(self.draft.prefix)

    def modality_of(self, name: str | None) -> Modality | None:
        """Of the tower that the tensor belongs to, if any. `name` is plain."""
        return spec.modality if name and (spec := self._tower_of(name)) else None

    def _tower_of(self, name: str) -> TowerSpec | None:
        if not name.startswith(self._tower_prefixes):  # a checkpoint may have 300,000 tensors
            return self._held_by.get(name)
        return next((spec for spec in self._tower_specs if spec.path_of(name)), None)

    def is_optional(self, name: str) -> bool:
        """Whether it is the draft's or a tower's. `name` is plain."""
        return self.is_draft(name) or self.modality_of(name) is not None

    def parameters(self, of_draft: bool = False) -> list[str]:
        """The language model's, or the draft's."""
        names = (name for name in self.shapes if self.modality_of(name) is None)
        return [name for name in names if self.is_draft(name) == of_draft]

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None if the model has no place for the tensor."""
        name = self.tied.get(name, name)
        entry = self.pieces.get(name) or self.unquantized.get(name) or self.shapes.get(name)
        return None if entry is None else entry.shape

    def field_of(self, name: str) -> QuantTensor | None:
        """None unless the tensor is quantized."""
        return self.fields.get(self.parameter_of(self.tied.get(name, name)))

    def parameter_of(self, name: str) -> str:
        return self.pieces[name].parameter if name in self.pieces else name

    def stored_names(self, name: str) -> tuple[str, ...]:
        """What a tensor is written to: itself, unless it is still to be quantized."""
        return self.unquantized[name].names if name in self.unquantized else (name,)

    def calibrated_units(self) -> set[str]:
        """An unquantized model lacks them, and they do not follow from its weights."""
        kept = (name for name, x in self.fields.items() if x.role in (UNUSED_ROLE, "order"))
        return self.units([*kept, *(name for name in self.shapes if name.endswith(KV_SCALES))])

    def units(self, names: Iterable[str]) -> set[str]:
        if self.unquantized:
            names = (stored for name in names for stored in self.stored_names(name))
        return {unit for name in names for unit in self.pieces_of.get(name, (name,))}

    def summarise(self, units: set[str]) -> list[str]:
        """The fewest names that cover `units`."""
        names = set(units)
        for parameter in set(map(self.parameter_of, units)) & self.pieces_of.keys():
            if names.issuperset(self.pieces_of[parameter]):
                names.difference_update(self.pieces_of[parameter])
                names.add(parameter)
        return sorted(names)

    def format_hint(self, name: str) -> str:
        """The end of an error message, which is empty unless the tensor's module is quantized."""
        module = re.sub(r"(\.\d+\.\w+_proj)?\.\w+$", "", name[:200])
        if not (format_ := self._formats.get(module) or self._formats.get(name.rpartition(".")[0])):
            return ""
        names = ", ".join(re.sub(r"^\w+_proj_", "", field.name) for field in format_.fields)
        hint = f"; that module is in {format_.title}, and takes only that format ({names})"
        stacking = format_.fields[0].stacking
        what = "stacked experts" if stacking and stacking.joined else "weights"
        return hint + f", or in an update unquantized {what}" * can_round(format_)

    def hint_for(self, unknown_name: str) -> str:
        if hint := self.format_hint(unknown_name):
            return hint
        if self.modality_of(unknown_name):
            return "; with language_model_only=True, a tower's tensors are skipped"
        if unknown_name.startswith(HEAD) and any(x.startswith(HEAD) for x in self.tied):
            return "; for a head of its own, load with hf_overrides={'tie_word_embeddings': False}"
        if "lora_" in unknown_name:
            return "; for an adapter, give its folder, or a pair of its tensors and its config"
        close = difflib.get_close_matches(unknown_name[:200], self.shapes, n=1, cutoff=0.8)
        return f"; the nearest name is {close[0]!r}" if close else ""


def without_wrapper(name: str) -> str:
    for old, new in _RENAMED_PREFIXES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return name


def without_variable_suffix(name: str) -> str:
    """As a pytree, and so in a checkpoint, an NNX variable is a node that holds its array."""
    return name.removesuffix(".value").removesuffix(".raw_value")
