"""transformers, with the inputs of its matmuls rounded to FP8 as jaxllm's manual describes."""

from functools import partial
from unittest import mock

import numpy as np
import torch

from tests.support import quantizers
from tests.support.families import VARIANTS, make_reference
from tests.support.helpers import reference_logprobs

_SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BLOCKS = partial(quantizers.fp8_blocks, block=(128, 128))
SCHEME = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def save_fp8(folder, family, quantize=BLOCKS, scheme=SCHEME):
    """A model whose layers have sizes that FP8 activations need. Returns its reference."""
    model_type, fields = VARIANTS[family]
    model = make_reference(model_type, **fields | _SIZES | (_EXPERTS if "moe" in family else {}))
    model.set_experts_implementation("eager")
    quantizers.save_quantized(model, folder, quantize, scheme, only="layers")
    return model


def rounding_inputs(model):
    linear = torch.nn.functional.linear

    def rounded(x, weight, bias=None):
        is_large = not any(size % 128 for size in weight.shape)  # not a router, nor an adapter
        if is_large and weight is not model.lm_head.weight:
            groups = x.unflatten(-1, (-1, 128))
            peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
            x = ((groups * (448 / peaks)).to(quantizers.FP8).float() * peaks / 448).flatten(-2)
        return linear(x, weight, bias)

    return mock.patch.object(torch.nn.functional, "linear", rounded)


def prompt_logprobs(output, model):
    """Of the prompt's tokens: the engine's, the model's with rounded inputs, and its plain ones."""
    token_ids = output.prompt_token_ids
    ours = [
        row[id_].logprob for id_, row in zip(token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    with rounding_inputs(model):
        rounded = reference_logprobs(model, token_ids)
    own = np.arange(len(ours)), token_ids[1:]
    return np.array(ours), rounded[own], reference_logprobs(model, token_ids)[own]
