"""The sampler against transformers' logits processors, and against the softmax it draws from."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from jaxllm import SamplingParams
from jaxllm.engine.sampling import logprobs, stages
from jaxllm.engine.sampling.settings import Lookups, SamplerInputs, choose_draw, choose_stages

VOCAB_SIZE = 3001
PROMPT, OUTPUT = [3, 4, 5, 5], [5, 6, 6, 6, 7]


either_mode = pytest.mark.parametrize("invariant", [False, True], ids=["usual", "invariant"])


def sample(logits, all_params, positions=None, cuts=True, invariant=False):
    """The shaped logits and the tokens.

    Row i is in slot i, with `PROMPT` and `OUTPUT` behind it and token 2 as a stop.
    """
    vocab_size = logits.shape[1]
    inputs = [SamplerInputs(p, Lookups(p), PROMPT, {2}, p.seed or 0, 0) for p in all_params]
    settings = np.stack([x.settings(slot, vocab_size, cuts) for slot, x in enumerate(inputs)])
    settings["position"] = len(PROMPT + OUTPUT) if positions is None else positions
    rows = [entry.slot_state(OUTPUT, vocab_size) for entry in inputs]
    state = jax.tree.map(lambda *row: np.stack(row), *rows)

    @jax.jit
    def run(logits, packed, state):
        shaped, unpacked = logits, stages.unpack_settings(packed)
        for name in choose_stages(settings):
            shaped = stages.STAGES[name](shaped, unpacked, state, invariant)
        kind = choose_draw(settings)
        return shaped, stages.choose_tokens(shaped, unpacked, state, logits, kind, invariant)[0]

    return jax.device_get(run(logits, settings.view(np.int32).reshape(len(inputs), -1), state))


def expected_probabilities(row, params):
    scores, history = torch.tensor(row[None], dtype=torch.float64), torch.tensor([PROMPT + OUTPUT])
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        history, scores
    )
    for token in set(OUTPUT):
        scores[0, token] -= params.frequency_penalty * OUTPUT.count(token) + params.presence_penalty
    if len(OUTPUT) < params.min_tokens:
        scores[0, 2] = -np.inf
    for warper in (
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.MinPLogitsWarper(params.min_p),
        transformers.TopKLogitsWarper(params.top_k if params.top_k > 0 else len(row)),
        *([transformers.TopPLogitsWarper(params.top_p)] if params.top_p < 1 else []),
    ):
        scores = warper(history, scores)
    return scores.softmax(-1)[0].numpy()


def random_params(rng):
    options = {
        "temperature": rng.uniform(0.2, 2),
        "top_k": rng.choice([1, 2, 50, VOCAB_SIZE + 5, -1]),
        "top_p": rng.choice([1e-60, 0.3, 0.6, 0.9]),
        "min_p": rng.choice([0.01, 0.3, 1.0]),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "logit_bias": {1: 4.0, 5: -3.0},
        "min_tokens": rng.choice([5, 6]),
    }
    return SamplingParams(**{name: value for name, value in options.items() if rng.random() < 0.45})


@either_mode
@pytest.mark.parametrize("are_small", [False, True])
def test_a_batch_of_different_settings_matches_transformers(are_small, invariant):
    rng = np.random.default_rng(0)
    all_params = [random_params(rng) for _ in range(96)]
    if are_small:
        all_params = [
            p if p.top_p == 1 else replace(p, top_k=rng.integers(1, 65)) for p in all_params
        ]
    logits = rng.normal(0, 3, (len(all_params), VOCAB_SIZE)).astype(np.float32)
    logits[:, :8] += rng.choice([-3, 9], (len(all_params), 8))
    shaped, tokens = sample(logits, all_params, invariant=invariant)
    assert np.isfinite(shaped[np.arange(len(tokens)), tokens]).all()
    for row, actual, params in zip(logits, shaped, all_params, strict=True):
        expected = expected_probabilities(row, params)
        assert (np.isfinite(actual) == (expected > 0)).all(), params
        np.testing.assert_allclose(jax.nn.softmax(actual), expected, atol=1e-5)


@pytest.mark.parametrize("varied", ["seed", "high bits of the seed", "position"])
def test_draws_follow_the_softmax(varied):
    count, row, likely = (
        3000,
        np.full(400, -50, np.float32),
        [0, 1, 2, 3, 127, 128, 129, 256, 398, 399],
    )
    row[likely] = np.linspace(0, 2, 10)
    seeds = {"seed": range(count), "high bits of the seed": range(0, count << 32, 1 << 32)}
    all_params = [SamplingParams(temperature=0.7, seed=s) for s in seeds.get(varied, [9] * count)]
    positions = np.arange(count) if varied == "position" else None
    _, tokens = sample(np.tile(row, (count, 1)), all_params, positions)
    expected = expected_probabilities(row, all_params[0]) * count
    assert stats.chisquare(np.bincount(tokens)[likely], expected[likely]).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [0.7, 0.9])
def test_draws_without_a_cut_follow_the_nucleus(top_p):
    count, row = (
        3000,
        np.full(VOCAB_SIZE, -4.5, np.float32) - np.linspace(0, 1, VOCAB_SIZE, dtype="f4"),
    )
    row[[0, 1, 2, 127, 128, 129, 256, 2999, 3000]] = np.linspace(2.5, 4, 9)
    all_params = [SamplingParams(top_p=top_p, seed=seed) for seed in range(count)]
    shaped, tokens = sample(np.tile(row, (count, 1)), all_params, cuts=False)
    assert np.isfinite(shaped).all()
    expected, counts = (
        expected_probabilities(row, all_params[0]),
        np.bincount(tokens, None, len(row)),
    )
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], count * expected[expected > 0]).pvalue > 1e-3


def test_a_seed_gives_one_token_whatever_its_neighbours_ask_for():
    rng = np.random.default_rng(0)
    kinds = [{}, {"temperature": 0}, {"top_p": 0.8}, {"top_p": 0.3}, {"top_p": 0.8, "top_k": 9}]
    all_params = [SamplingParams(seed=n, **kinds[n % 5]) for n in range(100)]
    logits = rng.normal(0, 2, (100, VOCAB_SIZE)).astype(np.float32)
    _, together = sample(logits, all_params, cuts=False)
    for first in range(5):
        _, apart = sample(logits[first::5], all_params[first::5], cuts=False)
        np.testing.assert_array_equal(apart, together[first::5])


def test_the_invariant_draws_are_the_usual_ones():
    """Rounding alone could part them, and does not for these seeds."""
    kinds = [{}, {"temperature": 0}, {"top_p": 0.7}, {"top_p": 0.95}]
    all_params = [SamplingParams(seed=n, **kinds[n % 4]) for n in range(200)]
    logits = np.random.default_rng(0).normal(0, 2, (200, VOCAB_SIZE)).astype(np.float32)
    usual, invariant = (sample(logits, all_params, cuts=False, invariant=x) for x in (False, True))
    np.testing.assert_array_equal(invariant[1], usual[1])


def test_both_ways_to_a_cut_agree_where_rounding_decides():
    """A neighbour's large top-k chooses the other way. Each top-p lies on one of its row's sums."""
    logits = np.random.default_rng(0).normal(0, 1, (64, VOCAB_SIZE)).astype(np.float32)
    weights = np.exp(-np.sort(-logits)[:, :50].astype(np.float64))
    shares = weights[:, :20].sum(axis=1) / weights.sum(axis=1)
    all_params = [SamplingParams(top_k=50, top_p=x) for x in shares]

    def num_different(invariant):
        small, large = (
            sample(logits, [SamplingParams(top_k=k), *all_params[1:]], invariant=invariant)[0]
            for k in (2, 100)
        )
        return (small != large)[1:].any(axis=1).sum()

    assert num_different(invariant=True) == 0 < num_different(invariant=False)


def test_invariant_scores_list_equal_logits_in_order():
    logits = np.random.default_rng(0).integers(-400, 9, (3, VOCAB_SIZE)).astype(np.float32)
    for width in (5, 20):
        top = jax.jit(partial(logprobs.top, width, invariant=True))
        expected = np.argsort(-logits, kind="stable")[:, :width]
        np.testing.assert_array_equal(top(logits, np.zeros((3, 3), np.float32))[1], expected)


@pytest.mark.parametrize("top_k", [3, 100])
def test_ties_are_kept_whole_and_count_towards_top_p(top_k):
    logits = np.full((2, VOCAB_SIZE), -9, np.float32)
    logits[:, :200], logits[:, 777] = 0, np.log(50)  # a fifth of what top-k leaves
    shaped, _ = sample(logits, [SamplingParams(top_k=top_k, top_p=p) for p in (0.19, 0.21)])
    assert np.isfinite(shaped).sum(-1).tolist() == [1, 201]


def test_extreme_settings_still_pick_the_right_token():
    logits = np.tile(np.arange(-5, 5, dtype=np.float32), (4, 1))
    all_params = [
        SamplingParams(temperature=1e-9, repetition_penalty=1e300),
        SamplingParams(temperature=0, repetition_penalty=1e-300, logit_bias={6: -np.inf}),
        SamplingParams(temperature=0, top_k=1, top_p=0.1, logit_bias={"0": np.inf}),
        SamplingParams(top_k=10**30, top_p=1e-300),
    ]
    shaped, tokens = sample(logits, all_params)
    assert not np.isnan(shaped).any()
    assert tokens.tolist() == [9, 7, 0, 9]


@pytest.mark.parametrize(
    ("vocab_size", "invariant"),
    [(7, False), (128, False), (VOCAB_SIZE, False), (50_000, False), (50_000, True)],
)
def test_scores_match_a_sort(vocab_size, invariant):
    rng = np.random.default_rng(vocab_size)
    logits = rng.normal(0, 3, (5, vocab_size)).astype(np.float32)
    logits[0].sort()  # the whole top in one block
    tokens = rng.integers(vocab_size, size=5)
    own = jax.jit(partial(logprobs.own, invariant=invariant))(logits, tokens[:, None])
    top_logprobs, top_ids = jax.jit(partial(logprobs.top, 20, invariant=invariant))(logits, own)
    expected, order = torch.tensor(logits).log_softmax(-1).numpy(), np.argsort(-logits)
    np.testing.assert_array_equal(top_ids, order[:, :20])
    np.testing.assert_array_equal(own[:, 1], 1 + np.argmax(order == tokens[:, None], axis=-1))
    np.testing.assert_allclose(own[:, 0], expected[np.arange(5), tokens], atol=1e-5)
    np.testing.assert_allclose(top_logprobs, -np.sort(-expected)[:, :20], atol=1e-5)


@either_mode
def test_a_tokens_own_score_survives_extreme_logits(invariant):
    logits = np.full((5, 2000), -np.inf, np.float32)
    logits[:, [3, 700, 1999]] = [0, 1, 2], [-500, 400, 400], [1e30, -1e30, 0], [0] * 3, [0] * 3
    logits[3, 900], logits[4, 900] = np.nan, np.inf
    own = np.asarray(
        jax.jit(partial(logprobs.own, invariant=invariant))(logits, np.full((5, 1), 3))
    )
    expected = torch.tensor(logits[:3]).log_softmax(-1)[:, 3]
    np.testing.assert_allclose(own[:3, 0], expected, rtol=1e-6)
    assert own[:3, 1].tolist() == [3, 3, 1]
    assert not np.isfinite(own[3:, 0]).any()
