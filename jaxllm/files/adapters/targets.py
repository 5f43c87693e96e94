"""The matrices of a model that an adapter can change."""

import re
from typing import NamedTuple

from flax import nnx

from jaxllm.layers.embedding import Embedding
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Matrix
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of

HEAD_PATH = "lm_head"

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj)")


class Target(NamedTuple):
    out_size: int
    in_size: int
    is_quantized: bool
    is_embedding: bool = False
    # Of stacked experts:
    num_experts: int = 0
    parts: tuple[str, ...] = ()
    interleaved: bool = False
    input_first: bool = False

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.num_experts,) if self.num_experts else ()

    def rows_of(self, part: str) -> slice:
        """Which of an expert's outputs are those of its gate, say."""
        index, count = self.parts.index(part), len(self.parts)
        size = self.out_size // count
        return (
            slice(index, None, count)
            if self.interleaved
            else slice(index * size, (index + 1) * size)
        )


def find_targets(model: CausalLM) -> dict[str, Target]:
    """By the paths that an `Adapter` has. A draft's matrices are not among them."""
    targets = {}
    for path, layer in nnx.iter_modules(model.model):
        name = name_of(("model", *path))
        if isinstance(layer, Matrix):
            sizes = layer.out_size, layer.in_size
            targets[name] = Target(*sizes, bool(layer.format), isinstance(layer, Embedding))
        elif isinstance(layer, Experts):
            config = layer.config
            for projection, parts, out_size, in_size in layer.projections():
                own = Target(len(parts) * out_size, in_size, projection in dict(layer.formats))
                targets[f"{name}.{projection}"] = own._replace(
                    num_experts=config.num_experts,
                    parts=parts,
                    interleaved=config.interleaved,
                    input_first=config.input_first,
                )
    head = model.lm_head or model.model.embedding
    return targets | {HEAD_PATH: Target(head.out_size, head.in_size, bool(head.format))}


def find_expert(module: str, targets: dict[str, Target]) -> tuple[str, int, str] | None:
    """The stack's path, the expert and the part, for a module like `mlp.experts.3.up_proj`."""
    if match := _ONE_EXPERT.fullmatch(module):
        experts, expert, part = match.groups()
        for path in (f"{experts}.{part}", f"{experts}.gate_up_proj"):
            target = targets.get(path)
            if target and part in target.parts and int(expert) < target.num_experts:
                return path, int(expert), part
    return None
