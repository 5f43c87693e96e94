"""Random LoRA adapters for any small model, made by PEFT, which is also the oracle."""

import copy
import warnings

import numpy as np
import peft
import torch

from jaxllm.files.naming import without_wrapper
from tests.support.helpers import random_prompts, reference_logits

_TOWERS = ("vision", "visual", "audio", "sound", "multi_modal", "mlp1")
_ROUTERS = ("mlp.gate", "mixer.gate", "router", "router.proj")
KINDS = ("projections", "experts", "routers", "embedding", "head")


def targets_of(reference, kinds):
    """`LoraConfig`'s keywords that adapt those `KINDS` of matrix, as far as the model has them."""
    modules, parameters = [], []
    for name, module in reference.named_modules():
        if _kind_of(reference, name, module) not in kinds:
            continue
        if type(module) is torch.nn.Linear or isinstance(module, torch.nn.Embedding):
            modules.append(name)
        else:
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{x}" for x, _ in own if x.endswith(("_proj", "weight"))]
    return {"target_modules": modules, "target_parameters": parameters or None}


def _kind_of(reference, name, module):
    if any(word in name for word in _TOWERS):
        return None
    if name.endswith(_ROUTERS):
        return "routers" if hasattr(module, "weight") else None
    if name.endswith(".experts"):
        return "experts"
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    if name.endswith("lm_head"):
        return "head"
    # PEFT refuses Mamba's last projection, which its fused kernel would not call.
    is_refused = reference.config.model_type == "nemotron_h" and name.endswith("out_proj")
    return "projections" if isinstance(module, torch.nn.Linear) and not is_refused else None


def make_adapter(reference, folder=None, seed=0, kinds=("projections",), **fields):
    """A PEFT model around a copy of `reference`, saved in `folder` if one is given.

    `fields` are `LoraConfig`'s. `reference_logprobs` takes the result as it takes any model. PEFT
    has no DoRA for experts, nor for most routers.
    """
    defaults = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}
    if not fields.keys() & {"target_modules", "target_parameters"}:
        defaults |= targets_of(reference, kinds)
    with warnings.catch_warnings(action="ignore"):  # about tied heads, and saving the embedding
        model = peft.get_peft_model(copy.deepcopy(reference), peft.LoraConfig(**defaults | fields))
        _randomize(model, seed)
        if folder is not None:
            model.save_pretrained(folder)
    return model.eval()


def _randomize(model, seed):
    """B is not zero, and DoRA's magnitudes are not the norms. Otherwise any loader would pass."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_magnitude_vector" in name:
                tensor.uniform_(0.7, 1.3, generator=generator)
            elif "lora_A" in name:
                tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
            elif "lora_" in name:
                tensor.normal_(0, 0.15, generator=generator)
            elif tensor.requires_grad:  # a bias, or one of `modules_to_save`
                tensor += torch.empty_like(tensor).normal_(0, 0.05, generator=generator)


def with_weights(reference, weights):
    """A copy that has these arrays, by jaxllm's names. Its head is tied only if they lack one."""
    model = copy.deepcopy(reference)
    head = next(module for name, module in model.named_modules() if name.endswith("lm_head"))
    if "lm_head.weight" in weights:
        head.weight = torch.nn.Parameter(head.weight.clone())
    for name, tensor in _tensors_of(model).items():
        if name in weights:
            tensor.copy_(torch.tensor(np.array(weights[name], np.float32)))
    return model


def with_matrices(reference, adapter):
    """A copy to which the matrices of an `Adapter` are added, as that type defines them."""
    base = {name: x.numpy() for name, x in _tensors_of(reference).items()}
    weights = {"lm_head.weight": base["lm_head.weight"]}
    for path, x in adapter.on_host().matrices.items():
        name = path if path in base else f"{path}.weight"
        turns = name == path and reference.config.model_type.startswith(("gpt_oss", "llama4"))
        total = (base[name].mT if turns else base[name]) + x.scale * x.b @ x.a
        if x.magnitude is not None:
            axis = 0 if "embed" in path else -1
            total *= np.expand_dims(x.magnitude / np.linalg.norm(total, axis=axis), axis)
        weights[name] = total.mT if turns else total
    return with_weights(reference, weights)


def _tensors_of(model):
    return {without_wrapper(name): x for name, x in model.state_dict().items()}


def assert_same_model(actual, expected):
    token_ids = random_prompts(40)[0]["prompt_token_ids"]
    logits = (reference_logits(model, token_ids) for model in (actual, expected))
    np.testing.assert_allclose(*logits, atol=2e-4)
