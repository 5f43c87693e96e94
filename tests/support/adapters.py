"""Random LoRA adapters for any small model, made by PEFT, which is also the oracle."""

import copy
import warnings

import peft
import torch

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
            elif ".modules_to_save." in name:
                tensor += torch.empty_like(tensor).normal_(0, 0.05, generator=generator)
