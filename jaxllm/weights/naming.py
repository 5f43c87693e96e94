"""From the name that a checkpoint gives a tensor to its place among a model's parameters."""

from typing import Any

import numpy as np

from jaxllm.layers.experts import Piece
from jaxllm.models.census import expert_layers
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.layout import named_shapes

# Applied in turn. Multimodal wrappers nest the language model in either of the first two ways.
_RENAMED_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.": "",
    "backbone.": "model.",
}
# Older transformers saved this table, which follows from the config.
_DERIVED_SUFFIX = ".rotary_emb.inv_freq"


class Naming:
    def __init__(self, model: CausalLM, skipped: tuple[str, ...]) -> None:
        self.shapes, self.tied = named_shapes(model), model.tied_weights()
        self._skipped = skipped + model.model.unused_tensors()
        self._pieces: dict[str, Piece] = {}
        self.pieces_of: dict[str, dict[str, Piece]] = {}
        for prefix, layer in expert_layers(model).items():
            for name, piece in layer.pieces():
                self._pieces[f"{prefix}.{name}"] = piece
                self.pieces_of.setdefault(f"{prefix}.{piece.parameter}", {})[f"{prefix}.{name}"] = (
                    piece
                )

    def plain_name(self, stored_name: str) -> str | None:
        """Without any wrapper's prefix. None for a tensor that is to be skipped."""
        name = stored_name
        for old, new in _RENAMED_PREFIXES.items():
            if name.startswith(old):
                name = new + name.removeprefix(old)
        return None if name.startswith(self._skipped) or name.endswith(_DERIVED_SUFFIX) else name

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None if the model has no place for the tensor."""
        if piece := self._pieces.get(name):
            stacked = self.shapes[f"{name.rsplit('.', 3)[0]}.{piece.parameter}"]
            return view_of(np.broadcast_to(0, stacked.shape), piece).shape
        shape = self.shapes.get(self.tied.get(name, name))
        return None if shape is None else shape.shape


def view_of(stacked: np.ndarray, piece: Piece) -> Any:
    view = stacked[piece.position]
    return view.T if piece.transposed else view
