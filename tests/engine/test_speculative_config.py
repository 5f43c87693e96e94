"""The fields of `speculative_config`, as far as they need no files."""

import pytest

from jaxllm import LLM, InvalidArgumentError
from jaxllm.engine.speculative_config import read_speculative_config

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
SCHEDULE = "num_speculative_tokens_per_batch_size"
SYNTHETIC = NGRAM | {"rejection_sample_method": "synthetic"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("ngram", "must be a dict"),
        ({}, "needs a method or a model"),
        ({"method": "medusa"}, "the method in speculative_config must be"),
        ({"method": "ngram", "model": "a/b"}, "takes no model"),
        ({"model": 5}, "the model in speculative_config must be"),
        ({"model": "a/b", "subfolder": "c"}, "either model or subfolder"),
        ({"subfolder": "../c"}, "a folder inside the target's"),
        (NGRAM | {"num_speculative_token": 2}, "did you mean 'num_speculative_tokens'"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        (NGRAM | {"num_speculative_tokens": 17}, "num_speculative_tokens must be"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_max must be"),
        (NGRAM | {"draft_sample_method": "beam"}, "draft_sample_method must be"),
        (NGRAM | {"rejection_sample_method": "fly"}, "rejection_sample_method must be"),
        (NGRAM | {"posterior_alpha": 0.3}, "posterior_alpha .* not supported: no lossy"),
        (NGRAM | {"draft_load_config": {"download_dir": "x"}}, "only load_format"),
        (NGRAM | {SCHEDULE: [[1, 4]]}, r"a list of \[from, to, drafts\]"),
        (NGRAM | {SCHEDULE: [[2, 4, 1]]}, "start at 1"),
        (NGRAM | {SCHEDULE: [[1, 4, 1], [4, 8, 0]]}, "do not overlap"),
        (NGRAM | {"synthetic_acceptance_length": 2}, "goes with exactly one"),
        (SYNTHETIC, "goes with exactly one"),
        (SYNTHETIC | {"synthetic_acceptance_length": 4.5}, "synthetic_acceptance_length must"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [1, 0.5]}, "3 numbers"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5, 1, 0]}, "never rise"),
    ],
)
def test_a_bad_field_is_refused_before_any_file_is_read(given, message):
    with pytest.raises(InvalidArgumentError, match=message):
        LLM("/no/such/folder", speculative_config=given)


def test_an_engine_that_only_embeds_takes_no_draft():
    with pytest.raises(InvalidArgumentError, match="speculative_config is for generation"):
        LLM("/no/such/folder", speculative_config=NGRAM, runner="pooling")


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"model": "mtp", "revision": None}, "mtp"),
        ({"method": "ngram_gpu"}, "ngram"),
        ({"model": "[ngram]", "num-speculative-tokens": 2}, "ngram"),
    ],
)
def test_vllms_other_names_for_a_method(given, method):
    config = read_speculative_config(given)
    assert (config.method, config.model) == (method, None)


@pytest.mark.parametrize(
    ("low", "high", "lookup"),
    [(None, None, (5, 5)), (2, None, (2, 2)), (None, 3, (3, 3)), (2, 8, (2, 8))],
)
def test_one_bound_of_the_lookup_stands_for_both(low, high, lookup):
    given = NGRAM | {"prompt_lookup_min": low, "prompt_lookup_max": high}
    assert read_speculative_config(given).lookup == lookup


def test_a_schedule_covers_every_batch_size_and_keeps_within_the_drafts():
    rules = read_speculative_config(NGRAM | {SCHEDULE: [[9, 16, 0], [1, 4, 7]]}).rules(3)
    assert rules.schedule == ((1, 8, 3), (9, 2**16, 0))


@pytest.mark.parametrize("length", [1, 2.5, 4])
def test_synthetic_rates_add_up_to_the_length(length):
    config = read_speculative_config(SYNTHETIC | {"synthetic_acceptance_length": length})
    rates = config.rules(3).synthetic_rates
    assert (len(rates), 1 + sum(rates)) == (3, length)
    assert list(rates) == sorted(rates, reverse=True)
