"""Batch invariance through the kernels, at real widths. Tests may share a GPU, a process each."""

import json

import pytest
import transformers

from jaxllm import LLM, InvalidArgumentError, LoRARequest
from tests.support.adapters import KINDS, make_adapter
from tests.support.engine import backend_of
from tests.support.families import make_reference
from tests.support.invariance import DRAFTS, Trial, random_cases
from tests.support.real_widths import CUT_DOWN, QUANTIZED, VOCAB_SIZE, cut_down_config

pytestmark = pytest.mark.gpu

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = (1300, 1, 700, 129, 64, 255, *range(2, 70, 3))
# Each size takes other tiles. A compilation costs seconds, so there are few.
BUCKETS, LARGEST = ([1, 32, 128], [16, 256, 2048]), ([32], [2048])
OWN_ONLY = ({"logprobs": 0},)  # which depends on every logit


def engine(model, **keywords):
    sizes = {"max_model_len": 2048, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
    others = {"batch_invariant": True, "kv_cache_memory_bytes": 2**31, "use_tqdm_on_load": False}
    return LLM(model, **sizes | others | {"skip_tokenizer_init": True} | keywords)


def dummy_engine(family, folder, **keywords):
    (folder / "config.json").write_text(json.dumps(cut_down_config(family.removesuffix("-fp8"))))
    rounding = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if family.endswith("-fp8") else {}
    return engine(folder, load_format="dummy", **rounding | keywords)


def cases(**keywords):
    return random_cases(LENGTHS, 24, VOCAB_SIZE, OWN_ONLY, **keywords)


def assert_invariant(trial):
    assert backend_of(trial.llm).mosaic
    found = trial.differences(seed=1)
    print(*found, sep="\n", flush=True)  # the search for a cause compiles the steps again
    assert not found, trial.first_operation_that_differs()


@pytest.mark.parametrize(
    "family", [*CUT_DOWN, *(f"{x}-fp8" for x in CUT_DOWN), *(f"{x}-quantized" for x in QUANTIZED)]
)
def test_no_schedule_changes_a_bit(family, tmp_path):
    with dummy_engine(family, tmp_path) as llm:
        assert_invariant(Trial(llm, cases(), BUCKETS))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe-fp8", "nemotron_h"])
def test_the_portable_kernels_keep_the_promise(family, tmp_path, monkeypatch):
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", "1")
    with dummy_engine(family, tmp_path) as llm:
        assert_invariant(Trial(llm, cases(), ([1, 128], [16, 2048])))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "nemotron_h"])
def test_drafts_change_no_bit(family, tmp_path):
    with dummy_engine(family, tmp_path) as llm:
        trial = Trial(llm, cases(), LARGEST)
    with dummy_engine(family, tmp_path, speculative_config=DRAFTS) as llm:
        assert not trial.differences_with_drafts(llm, LARGEST)


def test_another_process_gives_the_same_bits(tmp_path):
    with dummy_engine("qwen3_5_moe", tmp_path) as llm:
        trial = Trial(llm, cases(), LARGEST)
    sizes = {"max_model_len": 1536, "max_num_seqs": 5, "max_num_batched_tokens": 512}
    others = {"load_format": "dummy", "kv_cache_memory_bytes": 2**30}
    assert not trial.differences_in_another_process(tmp_path, **sizes, **others)


def test_other_adapters_change_no_bit(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 64, "mlp_only_layers": [0]}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    reference = make_reference("qwen3_moe", vocab_size=VOCAB_SIZE, **sizes, **experts)
    reference.save_pretrained(tmp_path)
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    make_adapter(reference, tmp_path / "all", kinds=KINDS, r=6)
    make_adapter(reference, tmp_path / "dora", 1, use_dora=True, target_modules=attention)
    adapters = [LoRARequest(x, n, tmp_path / x) for n, x in enumerate(["all", "dora"], 1)]
    options = {"enable_lora": True, "max_loras": 2, "enable_lora_embedding_modules": True}
    with engine(tmp_path, dtype="bfloat16", **options) as llm:
        trial = Trial(llm, cases(adapters=[*adapters, None]), ([1, 128], [16, 2048]))
        assert_invariant(trial)
    with engine(tmp_path, dtype="bfloat16", max_lora_rank=64, **options) as llm:
        assert not trial.differences_in(llm, LARGEST)


def test_without_the_option_the_same_trial_fails(tmp_path):
    with dummy_engine("qwen3", tmp_path, batch_invariant=False) as llm:
        assert len(Trial(llm, cases(), ([1, 32], [2048])).differences(["together", "scored"])) == 2


def test_float32_is_refused(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"batch_invariant .* bfloat16 or float16"):
        dummy_engine("qwen3", tmp_path, dtype="float32")


def test_smollm2_over_a_thousand_tokens():
    kinds = ({"logprobs": 0}, {"logprobs": 0, "top_p": 0.95}, {"logprobs": 0, "temperature": 0})
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    with engine(SMOLLM2, max_num_seqs=32) as llm:
        texts = ["Once upon a time", "def quicksort(items):", "The Inca Empire was. " * 40]
        own = [
            x._replace(prompt=tokenizer.encode(text))
            for x, text in zip(random_cases([1] * 3, 1000, 1, kinds), texts, strict=True)
        ]
        trial = Trial(llm, own, ([1, 32], [16, 2048]))
        assert_invariant(trial)
    assert all(len(bits) == 1000 for bits in trial.alone)
    assert len({id_ for id_, _ in trial.alone[0]}) > 100
