"""Drafts after pictures: M-RoPE's offset and bidirectional spans are the target's alone."""

from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from jaxllm import LoRARequest
from tests.support.adapters import make_adapter
from tests.support.drafts import make_head
from tests.support.engine import assert_nothing_held, poison_state, squeezed, use_one_bucket_in_ci
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import edit_json, generate, tokens_of
from tests.support.media import (
    assert_media_matches,
    media_engine,
    media_prompt,
    plain_tokens,
    three_pictures,
)
from tests.support.proposers import ALWAYS, counted_drafts, proposing
from tests.support.seeing import SEEING
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow

FIRST, SECOND, _ = three_pictures()
exhaustive = pytest.mark.skipif(not IS_EXHAUSTIVE, reason="each compiles an engine")


def prompts_for(model):
    """One decodes while the other is still in its pictures."""
    return [media_prompt(model, "{} Why?", SECOND), media_prompt(model, "A {}{}", FIRST, SECOND)]


def check_drafts(llm, model):
    prompts, params = prompts_for(model), plain_tokens(16)
    poison_state(llm)
    with counted_drafts(llm) as counts:
        outputs = generate(llm, prompts, params)
    assert_media_matches(model, prompts, outputs)
    with proposing(llm, "random", outputs):
        again = generate(llm, prompts, params)
    assert_media_matches(model, prompts, again)
    assert tokens_of(again) == tokens_of(outputs)
    assert_nothing_held(llm)
    return counts


@pytest.mark.parametrize("mode", ["weights", pytest.param("data", marks=exhaustive)])
def test_m_rope_with_drafts_and_an_adapter_on_two_devices(mode, tmp_path):
    model = save_media_model(SEEING["qwen3_5"], tmp_path / "base")
    adapted = model._replace(reference=make_adapter(model.reference, tmp_path / "adapter"))
    keywords = {"speculative_config": ALWAYS, "enable_lora": True, "mm_encoder_tp_mode": mode}
    with media_engine(model, tensor_parallel_size=2, **keywords) as llm:
        use_one_bucket_in_ci(llm)
        check_drafts(llm, model)
        prompts, own = prompts_for(model), LoRARequest("own", 1, tmp_path / "adapter")
        run = partial(llm.generate, prompts, plain_tokens(32), use_tqdm=False, lora_request=own)
        with squeezed(llm):
            assert_media_matches(adapted, prompts, run())


def head_for(model, name):
    """Its `speculative_config`. The head is of a model with the same shapes."""
    if name == "draft_model":
        return {"method": name, "model": str(model.folder)}
    config = (head := make_head(name)).save(model.folder.with_name("other"))
    if "model" not in config:
        path, text = model.folder / "model.safetensors", model.reference.config.text_config
        save_file({k: x.clone() for k, x in (load_file(path) | head.tensors()).items()}, path)
        text = text.to_dict() | {"mtp_num_hidden_layers": 1}
        edit_json(model.folder / "config.json", text_config=text)
    return config


@exhaustive
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("qwen3_5", x) for x in ("mtp-qwen3_5", "dflash-speculators", "draft_model")),
        *(("gemma3", x) for x in ("eagle3.1", "dflash-speculators", "draft_model")),
        ("gemma4", "assistant"),
    ],
)
def test_each_proposer_drafts_after_pictures(family, name, tmp_path):
    model = save_media_model(SEEING[family], tmp_path / "target")
    config = ALWAYS | head_for(model, name)
    size = 96 if family == "gemma4" else 16
    with media_engine(model, speculative_config=config, max_num_batched_tokens=size) as llm:
        assert check_drafts(llm, model).drafted
