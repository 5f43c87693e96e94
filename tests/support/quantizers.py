"""Quantizes a transformers model with each format's own tools, which also give the exact values.

A quantizer takes a matrix, and returns its tensors by suffix and the float32 that they stand for.
"""

import json
import re
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.support.helpers import edit_json
from tests.support.published import split_experts

_NEVER = re.compile(r"embed|conv1d|router|gate\.weight|vision|visual|audio|sound|projector|norm")
FP8 = torch.float8_e4m3fn


def fp8_blocks(weight, block=(16, 32)):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    found = Fp8Quantize(owner)._quantize_one("x.weight", weight)
    if len(found) == 1:  # the blocks do not divide it
        return {"weight": weight}, weight
    exact = Fp8Dequantize(owner)._dequantize_one(*found.values(), torch.float32)
    return {name.removeprefix("x."): x for name, x in found.items()}, exact


def fp8_static(weight):
    """One scale for the matrix and one for its input, under transformers' names."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scale = (weight.abs().max() / torch.finfo(FP8).max).bfloat16()
    codes = (weight / scale).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max).to(FP8)
    scales = {"weight_scale_inv": scale, "activation_scale": torch.rand(()).bfloat16()}
    exact = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    return {"weight": codes, **scales}, exact


class Compressed:
    """compressed-tensors, rounding to the nearest code."""

    def __init__(self, stored_as, scale_dtype=torch.float32, **weights):
        self.stored_as, self.scale_dtype, self.weights = stored_as, scale_dtype, weights

    @property
    def config(self):
        groups = {"group_0": {"targets": ["Linear"], "weights": self.weights}}
        fields = {"format": self.stored_as, "config_groups": groups, "ignore": ["lm_head"]}
        return {"quant_method": "compressed-tensors", **fields}

    def __call__(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, utils

        is_fp4 = self.stored_as.startswith("nvfp4")
        args = QuantizationArgs(**self.weights, **({"scale_dtype": FP8} if is_fp4 else {}))
        low, high = (self._reduce(weight, way) for way in (torch.amin, torch.amax))
        state = {"weight": weight}
        if is_fp4:
            state["weight_global_scale"] = utils.generate_gparam(weight.min(), weight.max())
        scale, zero = utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.to(self.scale_dtype).float(), "weight_zero_point": zero}
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        compressor = BaseCompressor.get_value_from_registry(self.stored_as)
        stored = compressor.compress(state, scheme)
        if is_fp4:
            return stored | {"input_global_scale": torch.rand(1)}, _exact_fp4(stored, args)
        exact = compressor.decompress(stored, scheme)["weight"]
        return stored | {"weight_scale": stored["weight_scale"].to(self.scale_dtype)}, exact

    def _reduce(self, weight, way):
        if self.weights["strategy"] == "tensor":
            return way(weight).reshape(1)
        rows, columns = self.weights.get("block_structure") or (1, self.weights.get("group_size"))
        columns = columns or weight.shape[1]
        padding = 0, -weight.shape[1] % columns, 0, -len(weight) % rows
        padded = torch.nn.functional.pad(weight, padding)
        return way(padded.reshape(len(padded) // rows, rows, -1, columns), (1, 3))


def _exact_fp4(stored, args):
    """The library's own `decompress` rounds to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    packed, scales = stored["weight_packed"], stored["weight_scale"].float()
    codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(codes, scales, args=args, global_scale=stored["weight_global_scale"])


compressed_fp8 = partial(Compressed, "float-quantized", num_bits=8, type="float")
compressed_int = partial(Compressed, "pack-quantized", torch.bfloat16, type="int")
compressed_nvfp4 = Compressed(
    "nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16
)


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, second = NVFP4QTensor.quantize(weight.contiguous(), 16)
    exact = packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return stored | {"input_scale": torch.rand(())}, exact


def modelopt_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight)
    stored = {"weight": packed._quantized_data, "weight_scale": scale.reshape(())}
    return stored | {"input_scale": torch.rand(())}, packed.dequantize(torch.float32, scale=scale)


def mxfp4(weight):
    """Random blocks, for stacked experts `[expert, out, in]`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shape = (*weight.shape[:2], weight.shape[2] // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, shape, dtype=torch.uint8)
    exact = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"blocks": blocks, "scales": scales}, exact.mT


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape).to(torch.int32)


def _short_scales(weight, group_size, bits):
    """With so few bits that the tools' float16 products are exact."""
    shape = weight.shape[1] // group_size, len(weight)
    return (torch.randint(4, 8, shape) * 2.0 ** -(4 + bits)).half()


def gptq(weight, bits=4, desc_act=False, version=1):
    """Random codes, decoded by auto-round."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    (rows, columns), scales = weight.shape, _short_scales(weight, 32, bits)
    words = _random_words(columns * bits // 32, rows)
    zeros = _random_words(len(scales), rows * bits // 32)
    module, exact = qlinear_torch_zp if version == 1 else qlinear_torch, []
    layer = module.QuantLinear(bits, 32, columns, 32, bias=False, g_idx=True)
    layer.g_idx = layer.g_idx[torch.randperm(columns)] if desc_act else layer.g_idx
    # With `g_idx`, it cannot have more outputs than inputs.
    for band in zip(*(x.chunk(rows // 32, dim=1) for x in (words, zeros, scales)), strict=True):
        layer.qweight, layer.qzeros, layer.scales = band
        exact.append(layer(torch.eye(columns).half()).float().T)
    stored = {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": layer.g_idx}
    return stored, torch.cat(exact)


def auto_gptq(weight):
    """AutoGPTQ gives every layer a bias, which stays zero unless the model has one."""
    stored, exact = gptq(weight)
    return stored | {"bias": torch.zeros(len(weight)).half()}, exact


def awq(weight):
    """Random codes, decoded by auto-round."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    (rows, columns), scales = weight.shape, _short_scales(weight, 32, 4)
    words, zeros = _random_words(columns, rows // 8), _random_words(len(scales), rows // 8)
    exact = dequantize_gemm(words, zeros, scales, 4, 32).float().T
    return {"qweight": words, "qzeros": zeros, "scales": scales}, exact


def quantizer_for(name, by_pattern):
    if _NEVER.search(name) or name.endswith("bias"):
        return None
    return next((x for pattern, x in by_pattern.items() if re.search(pattern, name)), None)


def save_quantized(model, folder, quantize, config, *, only="", stacked=False, seed=0):
    """Also gives `model` the exact values. Returns the tensors of the file.

    `quantize` may be a dict from patterns of names to quantizers. `only` is a pattern too.
    """
    torch.manual_seed(seed)
    model.save_pretrained(folder)
    by_pattern = quantize if isinstance(quantize, dict) else {only: quantize}
    state, stored = model.state_dict(), {}
    if model.config.get_text_config().tie_word_embeddings:
        state = {name: x for name, x in state.items() if "lm_head" not in name}
    for name, tensor in (state if stacked else split_experts(state)).items():
        if not (own := quantizer_for(name, by_pattern)) or tensor.ndim < 2:
            stored[name] = tensor
        elif tensor.ndim == 3:  # input first
            tensors, exact = own(tensor.mT)
            for suffix, x in tensors.items():
                flipped = x.mT if x.ndim == 3 and own is not mxfp4 else x
                stored[name if suffix == "weight" else f"{name}_{suffix}"] = flipped
            tensor.copy_(exact.mT)
        else:
            tensors, exact = own(tensor.clone())
            stored |= {name.removesuffix("weight") + suffix: x for suffix, x in tensors.items()}
            tensor.copy_(exact)  # a view, for an expert
    stored = {name: x.contiguous().clone() for name, x in stored.items()}
    save_file(stored, folder / "model.safetensors")
    if "quantization" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_json(folder / "config.json", quantization_config=config)
    return stored
