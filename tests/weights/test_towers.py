"""A tower's weights in an engine: through sleep, updates and saves."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import load_model
from jaxllm.files.export.convert import convert
from tests.support.engine import held_tensors
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.helpers import small_engine
from tests.support.seeing import SEEING
from tests.support.towers import save_media_model

pytestmark = pytest.mark.slow
BIAS = "model.visual.merger.linear_fc2.bias"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_media_model(SEEING["qwen3_5"], tmp_path_factory.mktemp("qwen"))


def held_tower(llm):
    return held_tensors(llm, lambda name: "visual" in name)


def stored_tower(folder):
    return {k: x for k, x in load_file(folder / "model.safetensors").items() if "visual" in k}


def test_a_tower_stays_until_no_memory_and_no_file_holds_it(qwen, tmp_path, caplog):
    folder, tower = shutil.copytree(qwen.folder, tmp_path / "model"), stored_tower(qwen.folder)
    language_model = load_model(folder, dtype="float32")

    def sleep_and_update(level):
        llm.sleep(level)
        llm.wake_up()
        llm.update_weights(language_model)

    with small_engine(folder) as llm:
        llm.update_weights(language_model)
        sleep_and_update(2)
        np.testing.assert_equal(held_tower(llm), tower)

        llm.sleep(1)
        llm.update_weights({BIAS.removeprefix("model."): tower[BIAS] + 1})
        sleep_and_update(1)
        np.testing.assert_equal(held_tower(llm), tower | {BIAS: tower[BIAS] + 1})

        llm.save_checkpoint(tmp_path / "saved")
        shutil.rmtree(folder)
        sleep_and_update(2)
        np.testing.assert_equal(held_tower(llm), tower | {BIAS: tower[BIAS] + 1})

        shutil.rmtree(tmp_path / "saved")
        sleep_and_update(2)
        assert held_tower(llm) == {}
        llm.save_checkpoint(tmp_path / "saved")
        assert "will lack the image tower" in caplog.text

        llm.update_weights(qwen.reference)
        np.testing.assert_equal(held_tower(llm), tower)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="it compiles the quantizers")
def test_a_quantized_model_keeps_a_plain_tower_from_dummy_weights_on(qwen, tmp_path):
    tower = stored_tower(qwen.folder)
    with small_engine(qwen.folder, quantization="fp8", load_format="dummy") as llm:
        assert all(np.isfinite(x).all() and x.any() for x in held_tower(llm).values())
        llm.update_weights(tower)
        llm.save_checkpoint(tmp_path / "saved")
    back = convert(tmp_path / "saved", tmp_path / "back", None, False)
    ignored = json.loads((back / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [x.removeprefix("re:") for x in ignored]
    for module, _ in qwen.reference.named_modules():
        if module.endswith(("qkv", "linear_fc1", "q_proj")):
            assert any(re.match(x, module) for x in patterns) == ("visual" in module)
    with small_engine(back) as llm:
        np.testing.assert_equal(held_tower(llm), tower)
