"""Random checkpoints at real widths, which only a GPU makes quickly."""

import torch
import transformers

from tests.support.families import randomize
from tests.support.real_widths import cut_down_config


def save_at_real_widths(family, folder):
    config = transformers.AutoConfig.for_model(**cut_down_config(family))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomize(model).save_pretrained(folder)
    return type(model)
