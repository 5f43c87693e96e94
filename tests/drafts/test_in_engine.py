"""Each head in a running engine: the text is the target's, and the drafts are the oracle's."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformers.models.llama import modeling_llama

from jaxllm.models.drafts.dflash import DFlash
from jaxllm.models.drafts.gemma_assistant import GemmaAssistant
from jaxllm.models.drafts.head import ChainedHead
from tests.drafts.common import assert_logits_match, by_token_id
from tests.support import quantizers as q
from tests.support.drafts import HEADS, NUM_DRAFTS, make_head
from tests.support.engine import use_one_bucket_in_ci
from tests.support.exhaustive import IS_EXHAUSTIVE
from tests.support.formats import BLOCKS, MIXED, WIDER
from tests.support.helpers import (
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    round_attention_to_fp8,
    small_engine,
)

pytestmark = pytest.mark.slow

# The first takes two steps to prefill, and no position is drafted for in both. With this seed,
# no key or value of the FP8 case lies so near a tie that it and the oracle might round apart.
PROMPTS, MAX_TOKENS = random_prompts(41, 5, seed=1), 24
# Drafts and text are both kept to these, so that about half of the drafts are right.
TOKENS = [7, 8]
# The head, the number of devices, and the pages' type. The quantized cases stand for MTP.
CASES = [("assistant-unified", 2, "fp8"), ("eagle3-speculators", 2, "auto"), ("dflash", 2, "auto")]
if IS_EXHAUSTIVE:
    CASES = sorted({*CASES, *((name, 2, "auto") for name in HEADS)})


@pytest.fixture
def proposals(monkeypatch):
    """For each sequence of each proposal: its last position, its drafts, and their logits."""
    seen = {}

    def record(positions, is_whole, drafts, chosen, scores):
        logits = np.stack([by_token_id(*pair) for pair in scores], axis=1)
        for row in np.flatnonzero(is_whole):
            own = drafts[row].tolist(), chosen[row].tolist(), logits[row]
            seen[int(positions[row])] = own

    def spy(propose, head, target, state, cursor):
        chosen, scores, last = [], [], cursor.last_tokens

        def choose(logits, index, ids=None):
            scores.append((logits, ids))
            chosen.append(cursor.choose(logits, index, ids))
            return TOKENS[0] + (chosen[-1] + (last.positions + index) ** 2 // 7) % 2

        drafts, state = propose(head, target, state, replace(cursor, choose=choose))
        is_whole = (last.kv_lens > 0) & (last.positions + NUM_DRAFTS < cursor.limits)
        jax.debug.callback(record, last.positions, is_whole, drafts, jnp.stack(chosen, 1), scores)
        return drafts, state

    for kind in (ChainedHead, GemmaAssistant, DFlash):
        monkeypatch.setattr(kind, "propose", lambda *x, real=kind.propose: spy(real, *x))
    return seen


def drafting_engine(folder, config, size=1, **keywords):
    """Left to itself, it would stop using drafts that cost as much as their tiny target."""
    config = config | {"num_speculative_tokens_per_batch_size": [[1, 4, NUM_DRAFTS]]}
    llm = small_engine(folder, speculative_config=config, tensor_parallel_size=size, **keywords)
    use_one_bucket_in_ci(llm)
    return llm


def check_drafts(oracle, llm, proposals):
    """Returns how many tokens of the first prompt were a prefix hit."""
    proposals.clear()
    outputs = generate(llm, PROMPTS, greedy(MAX_TOKENS, logprobs=None, allowed_token_ids=TOKENS))
    jax.effects_barrier()
    strides = set()
    for output in outputs:
        start, generated = len(output.prompt_token_ids), output.outputs[0].token_ids
        token_ids = output.prompt_token_ids + generated
        rows = reference_logprobs(oracle.target, token_ids)[start - 1 : -1, TOKENS]
        assert len(generated) == MAX_TOKENS
        assert generated == [TOKENS[index] for index in rows.argmax(-1)]
        positions = sorted(x for x in proposals if start <= x < len(token_ids))
        assert len(positions) >= 4
        strides.update(np.diff(positions).tolist())
        for position in positions:
            drafts, chosen, logits = proposals[position]
            assert_logits_match(oracle, token_ids[: position + 1], drafts, logits)
            assert chosen == logits.argmax(-1).tolist()
    assert min(strides) == 1 < max(strides)  # drafts were both rejected and accepted
    return outputs[0].num_cached_tokens


@pytest.mark.parametrize(("name", "size", "pages"), CASES)
def test_a_head_drafts_as_its_oracle_does(name, size, pages, proposals, tmp_path, monkeypatch):
    oracle = make_head(name)
    if pages == "fp8":
        for modeling in {modeling_llama, sys.modules[type(oracle.target).__module__]}:
            round_attention_to_fp8(monkeypatch, modeling)
    with drafting_engine(tmp_path, oracle.save(tmp_path), size, kv_cache_dtype=pages) as llm:
        assert check_drafts(oracle, llm, proposals) == 0
        assert check_drafts(oracle, llm, proposals) > 0


@pytest.mark.parametrize(
    ("name", "quantizers", "scheme", "size"),
    [
        ("mtp-qwen3_5", {"layers": q.fp8_blocks}, BLOCKS, 2),
        (
            "mtp-qwen3_5_moe",
            {"_proj_[ab]|mtp.fc": None, "attn": q.modelopt_fp8, "": q.modelopt_nvfp4},
            *(MIXED, 1),
        ),
    ],
    ids=["fp8", "nvfp4"],
)
def test_a_quantized_head_with_a_plain_fc(name, quantizers, scheme, size, proposals, tmp_path):
    oracle = make_head(name, **WIDER)
    target, config = oracle.target, oracle.save(tmp_path)
    both = SimpleNamespace(
        config=target.config,
        save_pretrained=target.save_pretrained,
        state_dict=lambda: target.state_dict() | oracle.tensors(),
    )
    stored = q.save_quantized(both, tmp_path, quantizers, scheme)
    assert stored["mtp.layers.0.self_attn.q_proj.weight"].dtype == q.FP8
    assert stored["mtp.fc.weight"].dtype != q.FP8
    with drafting_engine(tmp_path, config, size) as llm:
        check_drafts(oracle, llm, proposals)
