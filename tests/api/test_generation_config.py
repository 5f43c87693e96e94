"""What `generation_config.json` changes, against transformers."""

import json

import pytest
import torch

from jaxllm import CheckpointError, SamplingParams
from tests.support.families import make_reference
from tests.support.helpers import generate, greedy, random_prompts, small_engine, tokens_of
from tests.support.servers import server_thread

PROMPT = random_prompts(9)


def write_generation(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))


def reference_tokens(**options):
    given = torch.tensor([PROMPT[0]["prompt_token_ids"]])
    options |= {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    return make_reference("llama").generate(given, **options)[0, 9:].tolist()


def test_suppressed_tokens_are_never_sampled_unless_a_request_biases_them(own_folder):
    free = reference_tokens()
    suppressed = sorted(set(free))
    write_generation(own_folder, suppress_tokens=[*suppressed, 10**6])
    with small_engine(own_folder) as llm:
        params = greedy(ignore_eos=True)
        assert tokens_of(generate(llm, PROMPT, params)) == [
            reference_tokens(suppress_tokens=suppressed)
        ]
        hot = SamplingParams(n=4, temperature=2, max_tokens=100, ignore_eos=True)
        assert all(set(x).isdisjoint(suppressed) for x in tokens_of(generate(llm, PROMPT, hot)))
        assert tokens_of(generate(llm, PROMPT, greedy(1, logit_bias={free[0]: 0}))) == [free[:1]]


def test_max_new_tokens_is_the_default_where_a_route_has_none(own_folder):
    write_generation(own_folder, max_new_tokens=3)
    messages = [{"role": "user", "content": "Hi"}]
    with server_thread({"m": own_folder}) as server:

        def count(route, **body):
            reply = server.http.post(f"/v1/{route}", json=body | {"ignore_eos": True})
            return reply.json()["usage"]["completion_tokens"]

        limits = ({}, {"max_tokens": 6}, {"max_completion_tokens": 2}, {"min_tokens": 5})
        assert [count("chat/completions", messages=messages, **x) for x in limits] == [3, 6, 2, 5]
        assert [count("completions", prompt="Hi", **x) for x in ({}, {"max_tokens": None})] == [
            16,
            3,
        ]


def test_fields_that_are_not_applied_are_named(own_folder, caplog):
    write_generation(own_folder, no_repeat_ngram_size=3, num_beams=1, bad_words_ids=None)
    small_engine(own_folder).close()
    assert "generation_config.json: no_repeat_ngram_size will not be applied" in caplog.text


@pytest.mark.parametrize("value", ["7", [1.5], [[1]]])
def test_bad_suppress_tokens_are_refused(own_folder, value):
    write_generation(own_folder, suppress_tokens=value)
    with pytest.raises(CheckpointError, match="suppress_tokens in generation_config"):
        small_engine(own_folder)
