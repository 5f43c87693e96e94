"""What a family's processor makes of an image or a clip: a tower's inputs, and a prompt's text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

import jaxllm._checks as check

Modality = Literal["image", "audio"]
Check = Callable[[str, Any], Any]  # takes an option's name and value, and gives the value


class Crop(NamedTuple):
    """What a tower encodes in one launch: a picture, a tile of one, or a clip."""

    size: int  # in the unit of the tower's buckets, such as patches
    arrays: Mapping[str, np.ndarray]  # as `Tower.input_shapes` names them, without padding
    num_rows: int  # how many of the tower's rows are real. They come first


class Prepared(NamedTuple):
    """One item of a prompt."""

    crops: tuple[Crop, ...]
    # Replaces the placeholder before the prompt is tokenized. Each `row_token` in it takes the
    # next row of the crops.
    text: str
    # For M-RoPE, int32 `[3, row]`, counted from the position of the first row's token. The rows'
    # tokens are then consecutive, and the next token's position is one past the largest.
    rope_positions: np.ndarray | None = None

    @property
    def num_rows(self) -> int:
        return sum(crop.num_rows for crop in self.crops)


@dataclass(frozen=True, kw_only=True)
class Processor:
    """Its fields are plain values, so it can be pickled, and its `repr` tells settings apart."""

    modality: ClassVar[Modality] = "image"
    option_names: ClassVar[tuple[str, ...]] = ()  # what it takes of `mm_processor_kwargs`

    placeholder: str  # the one token that stands for an item in a prompt
    row_token: str  # the token whose embedding a row of the tower replaces
    markers: tuple[str, str] = ("", "")  # what the chat template writes around the placeholder
    sampling_rate: int = 0  # of audio

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Checks and applies those of `options` that are among `option_names`."""
        return self

    def _with_checked(self, options: Mapping[str, Any], **checks: Check) -> Self:
        """Sets the fields that `checks` names. An option that is null or absent changes nothing."""
        given = {name: x for name in checks if (x := options.get(name)) is not None}
        return replace(self, **{name: checks[name](name, x) for name, x in given.items()})

    def prepare(self, decoded: Any) -> Prepared:
        """From a Pillow image in RGB, or from float32 samples of one channel at `sampling_rate`.

        An item that the family cannot take is an `InvalidArgumentError`.
        """
        raise NotImplementedError


def read_size(options: Mapping[str, Any], **defaults: int) -> list[Any]:
    """The fields of the option `size` that `defaults` names, still to be checked."""
    size = options.get("size") or {}
    if not isinstance(size, Mapping) or any(size[x] for x in size.keys() - defaults.keys()):
        check.refuse("size", f"an object with {' and '.join(defaults)}", size)
    return [default if size.get(name) is None else size[name] for name, default in defaults.items()]
