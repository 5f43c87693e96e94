"""TRL drives the engine, and its trainer is the oracle. `scripts/test-trl` runs these."""

import importlib.util
from functools import partialmethod

import pytest

if not importlib.util.find_spec("trl"):
    pytest.skip("needs TRL; see scripts/test-trl", allow_module_level=True)

import peft
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from jaxllm import LLM, InvalidArgumentError
from jaxllm.trl import Rollout
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.families import make_variant
from tests.support.manual import ROOT, blocks
from tests.support.scripted import TEMPLATE, TOKENIZER

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"max_model_len": 64, "dtype": "float32"}
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def float32(monkeypatch, tmp_path):
    """TRL's default of bfloat16 would hide small errors in its rounding."""
    own = {"bf16": False, "use_cpu": not HAS_GPU, "report_to": "none", "disable_tqdm": True}
    monkeypatch.setattr(GRPOConfig, "__init__", partialmethod(GRPOConfig.__init__, **own))
    monkeypatch.setattr(Rollout, "__init__", partialmethod(Rollout.__init__, dtype="float32"))
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batches(monkeypatch):
    """Each rollout as the trainer got it, with its gap to the trainer's model of that moment."""
    found, generate = [], GRPOTrainer._generate_and_score_completions

    def record(trainer, inputs):
        batch = generate(trainer, inputs)
        assert trainer.rollout_func.llm.is_sleeping()
        found.append(batch | {"gap": gap_to(trainer, batch)})
        return batch

    monkeypatch.setattr(GRPOTrainer, "_generate_and_score_completions", record)
    return found


@pytest.fixture
def updates(monkeypatch):
    """The step of each update of the engine's own weights."""
    steps, update = [], LLM.update_weights

    def record(llm, weights, weight_version):
        steps.append(weight_version)
        return update(llm, weights, weight_version=weight_version)

    monkeypatch.setattr(LLM, "update_weights", record)
    return steps


def gap_to(trainer, batch):
    tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    with torch.no_grad():
        logprobs, *_ = trainer._get_per_token_logps_and_entropies(
            trainer.model, tokens, mask, batch["completion_ids"].shape[1]
        )
    gaps = (logprobs - batch["sampling_per_token_logps"]) * batch["completion_mask"]
    return gaps.abs().max().item()


def assert_on_policy(trainer, batches):
    """The last line shows that an engine which missed an update would have been caught."""
    assert len(batches) >= 3
    assert max(batch["gap"] for batch in batches) < TOLERANCE
    assert gap_to(trainer, batches[-1]) > 100 * TOLERANCE


def save(variant, folder):
    make_variant(variant).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def make_tokenizer():
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, chat_template=TEMPLATE, **special)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save("llama", tmp_path_factory.mktemp("llama"))


def make_trainer(folder, rollout=None, peft_config=None, tools=None, **settings):
    def reward(completions, **_):
        return [float(sum(map(str.isalpha, text))) for text in completions]

    defaults = {"max_completion_length": 8, "temperature": 0.8, "num_generations": 4}
    dataset = Dataset.from_dict({"prompt": ["hello", "once upon a time"] * 4})
    return GRPOTrainer(
        model=folder,
        rollout_func=rollout or Rollout(folder, load_format="dummy", **SMALL),
        processing_class=make_tokenizer(),
        reward_funcs=reward,
        train_dataset=dataset,
        eval_dataset=dataset.take(2),
        peft_config=peft_config,
        tools=tools,
        args=GRPOConfig(**defaults | {"learning_rate": 1e-2, "max_steps": 3} | settings),
    )


def test_the_guide_trains_on_policy(folder, batches):
    [code] = blocks(ROOT / "docs/trl.md", "python")
    exec(code.replace(SMOLLM2, folder).replace("1e-6", "1e-2"), names := {})
    assert_on_policy(names["trainer"], batches)
    assert len(batches[0]["completion_ids"].unique(dim=0)) == 8
    # It slept at level 2, and has nothing to go back to.
    assert "model.norm.weight" in names["trainer"].rollout_func.llm.wake_up().missing_weights


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "lora": ("qwen3", {"target_modules": "all-linear"}),
    "dora": ("qwen3", {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"]}),  # tied
    "merged": ("llama", {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "lora_only"}),
    "experts": ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "hybrid": ("qwen3_5", None),
}
if IS_EXHAUSTIVE:
    others = "qwen2", "mistral", "qwen3_moe", "gemma3", "gemma4", "gpt_oss", "nemotron_h"
    CASES |= {name: (name, None) for name in others}
    adapted = "qwen3_5", "gemma3", "gemma4", "gpt_oss"
    CASES |= {f"{name}-lora": (name, {"target_modules": "all-linear"}) for name in adapted}


@pytest.mark.parametrize("case", CASES)
def test_a_model_trains_on_policy(case, batches, updates, tmp_path):
    variant, lora = CASES[case]
    config = lora and peft.LoraConfig(r=4, task_type="CAUSAL_LM", **lora)
    trainer = make_trainer(save(variant, tmp_path / "model"), peft_config=config)
    frozen = {x: x.clone() for x in trainer.model.parameters() if not x.requires_grad}
    trainer.train()
    assert_on_policy(trainer, batches)
    assert all(torch.equal(x, before) for x, before in frozen.items())
    assert set(updates) == ({0} if lora and case != "merged" else {0, 1, 2})
    assert trainer.rollout_func.llm.get_weight_version() == "2"


@pytest.mark.parametrize("keywords", [{"sleep_level": 2}, {"enable_lora": False}], ids=str)
def test_the_base_is_sent_in_each_step_on_request(keywords, folder, batches, updates):
    rollout = Rollout(folder, load_format="dummy", **SMALL, **keywords)
    trainer = make_trainer(folder, rollout, peft.LoraConfig(r=4))
    trainer.train()
    assert_on_policy(trainer, batches)
    assert set(updates) == {0, 1, 2}


def test_a_base_that_starts_or_stops_changing_is_followed(folder, batches):
    trainer = make_trainer(folder, peft_config=peft.LoraConfig(r=4, init_lora_weights=False))
    llm, norm = trainer.rollout_func.llm, trainer.model.get_base_model().model.norm.weight
    for is_trained in (False, True, False):
        norm.requires_grad_(is_trained)
        norm.data *= 1 + is_trained
        trainer._generate_and_score_completions([{"prompt": "hello"}] * 4)
    assert max(batch["gap"] for batch in batches) < TOLERANCE
    assert trainer.rollout_func.llm is llm


def test_an_fp8_engine_follows_the_trainer(folder, batches):
    trainer = make_trainer(folder, Rollout(folder, quantization="fp8", **SMALL))
    trainer.train()
    assert len(batches) == 3
    assert max(batch["gap"] for batch in batches) < gap_to(trainer, batches[0]) / 4


def test_evaluation_and_reused_rollouts_stay_on_policy(folder, batches):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    trainer = make_trainer(folder, num_iterations=2, max_steps=4, **evaluation)
    trainer.train()
    assert len(batches) == 6
    assert max(batch["gap"] for batch in batches) < TOLERANCE
    assert trainer.rollout_func.llm.get_weight_version() == "4"


def test_the_trainers_settings_reach_the_engine(folder):
    trainer = make_trainer(folder, top_k=1)
    greedy = trainer.rollout_func(["hello"] * 2, trainer)
    first, second = greedy["completion_ids"]
    assert first == second
    assert greedy["logprobs"] == [[0] * 8] * 2
    assert greedy["prompt_ids"][0] == trainer.processing_class("hello").input_ids
    trainer.eos_token_ids = [first[3]]
    [stopped] = trainer.rollout_func(["hello"], trainer)["completion_ids"]
    assert stopped == first[: first.index(first[3]) + 1]
    trainer.args.generation_kwargs = {"allowed_token_ids": [7]}
    assert trainer.rollout_func(["hello"], trainer)["completion_ids"] == [[7] * 8]


def test_an_error_leaves_the_engine_asleep_and_usable(folder):
    trainer = make_trainer(folder)
    rollout = trainer.rollout_func
    with pytest.raises(InvalidArgumentError, match="larger max_model_len"):
        rollout(["x" * 60], trainer)
    assert rollout.llm.is_sleeping()
    assert len(rollout(["x"], trainer)["completion_ids"]) == 1
    trainer.args.generation_kwargs = {"seed": 1}
    with pytest.raises(InvalidArgumentError, match="neither n nor a seed"):
        rollout(["x"], trainer)
    trainer.tools = [print]
    with pytest.raises(InvalidArgumentError, match="does not support tools"):
        rollout(["x"], trainer)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False), "ties"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learned prompts"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(config, message, tmp_path):
    folder = save("qwen3", tmp_path / "model")
    trainer = make_trainer(folder, Rollout(folder, enable_lora=False, **SMALL))
    trainer.model = peft.get_peft_model(trainer.model, config)
    with pytest.raises(InvalidArgumentError, match=message):
        trainer.rollout_func(["hello"], trainer)


def test_another_model_than_the_trainers_is_refused(folder):
    deeper = {"hf_overrides": {"num_hidden_layers": 3}, "load_format": "dummy"}
    trainer = make_trainer(folder, Rollout(folder, **deeper, **SMALL))
    with pytest.raises(InvalidArgumentError, match=r"lacks .*layers\.2"):
        trainer.train()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, peft.LoraConfig(r=4)], ids=["full", "lora"])
def test_weights_stay_on_the_gpu_and_its_memory_changes_hands(config, folder, batches, monkeypatch):
    rollout = Rollout(folder, kv_cache_memory_bytes=8 * 2**30, **SMALL)
    trainer, free = make_trainer(folder, rollout, config), {}
    update, generate = rollout.llm.update_weights, rollout.llm.generate

    def update_without_the_host(tensors, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", None)
            update(tensors, **keywords)

    def measure(*arguments, **keywords):
        free["awake"] = torch.cuda.mem_get_info()[0]
        return generate(*arguments, **keywords)

    monkeypatch.setattr(rollout.llm, "update_weights", update_without_the_host)
    monkeypatch.setattr(rollout.llm, "generate", measure)
    trainer.train()
    assert_on_policy(trainer, batches)
    assert torch.cuda.mem_get_info()[0] - free["awake"] > 7 * 2**30
