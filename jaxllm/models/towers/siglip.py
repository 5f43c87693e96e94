"""SigLIP, which encodes a square of one size. Gemma 3 and Idefics 3 both see through it."""

from collections.abc import Mapping

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.linear import declare
from jaxllm.media.pixels import NUM_CHANNELS
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers import encoder
from jaxllm.models.towers.layers import Group, LayerNorm
from jaxllm.models.towers.patches import PatchProjection, PatchTower
from jaxllm.models.towers.settings import MAX_LAYERS, divide, read_activation
from pallas_kernels.backend import Backend

_PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"


def patches_per_side(vision: HFConfig) -> int:
    """Pixels beyond the last whole patch are not seen."""
    return vision.size("image_size", 224, limit=4096) // vision.size("patch_size")


def require_fit(vision: HFConfig, name: str, side: int) -> None:
    """`side` is the processor's setting of that name."""
    if side // vision.size("patch_size") != patches_per_side(vision):
        raise InvalidArgumentError(
            f"the processor's {name} is {side}, and the tower's image_size is "
            f"{vision.size('image_size', 224)}"
        )


class SiglipTower(PatchTower):
    """A family adds the projector, which makes one row of each square of `merge` patches a side."""

    takes_places = False

    def __init__(self, vision: HFConfig, merge: int, dtype: DTypeLike) -> None:
        size, width = vision.size("hidden_size"), vision.size("intermediate_size", 3072)
        num_heads, eps = vision.size("num_attention_heads"), vision.positive("layer_norm_eps", 1e-6)
        head_dim = divide(size, num_heads, "hidden_size by num_attention_heads")
        activation = read_activation(vision, "hidden_act", "gelu_pytorch_tanh")
        side, self.patch_size = patches_per_side(vision), vision.size("patch_size")
        divide(side, merge, "the patches of a side by those of a token")
        self.merge, self.buckets = merge, (side**2,)
        self.block_sizes = encoder.BlockSizes(size, width, num_heads, dtype)
        kernel = size, NUM_CHANNELS, self.patch_size, self.patch_size
        self.embeddings = Group(
            patch_embedding=PatchProjection(kernel, dtype, bias=True),
            position_embedding=Group(weight=declare((side**2, size), dtype)),
        )
        layers = [
            encoder.Block(
                layer_norm1=LayerNorm(size, eps, dtype),
                self_attn=encoder.SelfAttention(
                    size, num_heads, head_dim, dtype, True, _PROJECTIONS
                ),
                layer_norm2=LayerNorm(size, eps, dtype),
                mlp=encoder.MLP((size, width, size), dtype, activation),
            )
            for _ in range(vision.size("num_hidden_layers", 12, MAX_LAYERS))
        ]
        self.encoder = Group(layers=nnx.List(layers))
        self.post_layernorm = LayerNorm(size, eps, dtype)

    def encode(self, arrays: Mapping[str, jax.Array], backend: Backend) -> jax.Array:
        x = self.embeddings.patch_embedding(arrays) + self.embeddings.position_embedding.weight[...]
        x = encoder.run_blocks(self.encoder.layers, x, encoder.Patches(backend))
        return self.post_layernorm(x)
