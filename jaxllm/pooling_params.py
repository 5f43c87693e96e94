"""How one input becomes an embedding."""

from dataclasses import dataclass

import jaxllm._checks as check


@dataclass(kw_only=True)
class PoolingParams:
    """Embedding settings, with vLLM's names. None leaves the choice to the model's own files."""

    dimensions: int | None = None  # how many of the vector's first values are kept
    use_activation: bool | None = None  # whether it is then scaled to length 1
    truncate_prompt_tokens: int | None = None  # -1 is the most that the model takes

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = check.integer("dimensions", self.dimensions, 1)
        if self.use_activation is not None:
            self.use_activation = check.flag("use_activation", self.use_activation)
        if (count := self.truncate_prompt_tokens) is not None:
            self.truncate_prompt_tokens = check.integer("truncate_prompt_tokens", count, -1)
            if not self.truncate_prompt_tokens:
                check.refuse("truncate_prompt_tokens", "-1 or at least 1", count)
