"""The towers of Gemma 4, Mistral 3 and Llama 4 at their real widths, in bfloat16."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import named_shapes
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend, choose_backend
from tests.support.pictures import picture
from tests.support.pretend_cudnn import pretend_cudnn
from tests.support.seeing import REAL_WIDTHS, SEEING
from tests.support.towers import decoder_inputs, load_tower, save_media_model


def engine_weights(tower, layout):
    """With projections fused, as the engine has them."""
    tensors, parts = named_shapes(tower), [[] for _ in layout.names]
    for name, place in layout.places.items():
        parts[place.array_index].append(tensors[name])
    return [jnp.concatenate(own) if len(own) > 1 else own[0] for own in parts]


def program(layout, backend):
    return jax.jit(lambda weights, arrays, size: layout.bind(weights)(arrays, size, backend))


def their_rows(model, inputs, row_id, dtype):
    """Loaded from the file, because casting a model would also round its rope frequencies."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    reference = transformers.AutoModelForMultimodalLM.from_pretrained(model.folder, dtype=dtype)
    inputs = {name: torch.as_tensor(x, device=device) for name, x in inputs.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    embedded = decoder_inputs(reference.to(device), inputs)["inputs_embeds"]
    return embedded[inputs["input_ids"] == row_id].float().cpu().numpy()


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(name, tmp_path):
    fields, make_processor = REAL_WIDTHS[name]
    family = replace(SEEING[name], fields=fields, make_processor=make_processor)
    model, image = save_media_model(family, tmp_path), picture(640, 300)
    tower, processor = load_tower(tmp_path, dtype="bfloat16")
    layout = WeightLayout(tower, backend := choose_backend(jax.devices()[0], jnp.bfloat16))
    weights, run, rows = engine_weights(tower, layout), program(layout, backend), []
    for crop in processor.prepare(image).crops:
        arrays = tower.pad(crop, min(x for x in tower.buckets if x >= crop.size))
        rows.append(np.asarray(run(weights, arrays, crop.size), np.float32)[: crop.num_rows])

    inputs = model.processor(text=[processor.placeholder], images=[[image]], return_tensors="pt")
    row_id = model.processor.tokenizer.convert_tokens_to_ids(processor.row_token)
    exact, rounded = (their_rows(model, inputs, row_id, x) for x in (torch.float32, torch.bfloat16))
    ours, theirs = (np.linalg.norm(x - exact, axis=-1) for x in (np.concatenate(rows), rounded))
    scale = np.linalg.norm(exact, axis=-1).mean()
    print(f"{name}: a row's error is {ours.mean() / scale:.4f}; theirs {theirs.mean() / scale:.4f}")
    assert ours.mean() < 1.25 * theirs.mean() < 0.05 * scale
    assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_the_largest_bucket_lowers_for_cuda(name):
    fields = {"model_type": SEEING[name].model_type, "text_config": {"hidden_size": 5120}}
    config, backend = HFConfig(fields | REAL_WIDTHS[name][0]), Backend(mosaic=True)
    tower = find_family(config).towers[0].build(config, jnp.bfloat16)
    layout, arrays = WeightLayout(tower, backend), tower.input_shapes(tower.buckets[-1])
    with pretend_cudnn():
        traced = program(layout, backend).trace(layout.shapes, arrays, 9)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("cudnn" in text) == (name != "gemma4_unified")
