"""Which adapters the slots can hold. It needs neither a device nor a model."""

from dataclasses import dataclass

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter

# vLLM's names for the projections that it fuses.
_FUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_FUSED |= dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz")
_FUSED |= dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba")


@dataclass(frozen=True)
class SlotLimits:
    num_slots: int
    max_rank: int
    max_expert_rank: int | None = None  # if not `max_rank`
    target_modules: tuple[str, ...] | None = None  # None is all
    has_embeddings: bool = False  # the head too

    def rank_of(self, path: str) -> int:
        return (_is_of_experts(path) and self.max_expert_rank) or self.max_rank

    def obstacle(self, path: str) -> str | None:
        """Why a matrix has no slots, if it has none."""
        if self.target_modules is not None and names_of(path).isdisjoint(self.target_modules):
            return f"lora_target_modules has only {', '.join(self.target_modules)}"
        if path.rpartition(".")[2].startswith(("lm_head", "embed")) and not self.has_embeddings:
            return "the embedding and the head need enable_lora_embedding_modules"
        return None

    def check(self, adapter: Adapter) -> None:
        for path, matrix in adapter.matrices.items():
            if why := self.obstacle(path):
                raise InvalidArgumentError(f"the adapter changes {path}, but {why}")
            if matrix.rank > (limit := self.rank_of(path)):
                is_own = _is_of_experts(path) and self.max_expert_rank
                option = "max_expert_lora_rank" if is_own else "max_lora_rank"
                raise InvalidArgumentError(
                    f"the adapter has rank {matrix.rank} for {path}, but {option} is {limit}"
                )


def names_of(path: str) -> set[str]:
    """Those by which `target_modules` can choose a matrix. Stacked experts have only one."""
    name = "experts" if _is_of_experts(path) else path.rpartition(".")[2]
    return {name, _FUSED.get(name, name)}


def _is_of_experts(path: str) -> bool:
    return path.rpartition(".")[0].endswith(".experts")
