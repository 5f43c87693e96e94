"""What `generation_config.json` changes, against transformers."""

import json

import pytest
import torch

from jaxllm import CheckpointError, InvalidArgumentError, SamplingParams
from jaxllm.engine.options import EngineOptions
from tests.support.engine import handle_of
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


def test_the_defaults_can_come_from_elsewhere_but_suppressed_tokens_stay(own_folder, tmp_path):
    write_generation(own_folder, temperature=0.5, top_k=3, suppress_tokens=[7])
    write_generation(tmp_path, top_p=0.5)

    def defaults(**keywords):
        with small_engine(own_folder, **keywords) as llm:
            assert handle_of(llm).inputs.defaults.suppressed_ids == {7}
            return llm.get_default_sampling_params()

    assert defaults(generation_config="vllm") == SamplingParams()
    assert defaults(generation_config=tmp_path) == SamplingParams(top_p=0.5)
    overrides = {"top_k": 9, "max_new_tokens": 2}
    expected = SamplingParams(temperature=0.5, top_k=9, max_tokens=2)
    assert defaults(override_generation_config=overrides) == expected
    with pytest.raises(InvalidArgumentError, match="with its overrides: top_p"):
        defaults(override_generation_config={"top_p": 2})
    with pytest.raises(InvalidArgumentError, match="a folder that holds generation_config"):
        defaults(generation_config="none")


def test_llama_4s_temperature_tuning_moves_to_the_models_config():
    given = {"attn_temperature_tuning": True, "top_k": 1}
    options = EngineOptions(override_generation_config=given, hf_overrides={"a": 1})
    assert options.hf_overrides == {"a": 1, "attn_temperature_tuning": True}
    assert options.override_generation_config == {"top_k": 1}


def test_fields_that_are_not_applied_are_named(own_folder, caplog):
    write_generation(own_folder, no_repeat_ngram_size=3, num_beams=1, bad_words_ids=None)
    small_engine(own_folder).close()
    assert "generation_config.json: no_repeat_ngram_size will not be applied" in caplog.text


@pytest.mark.parametrize("value", ["7", [1.5], [[1]]])
def test_bad_suppress_tokens_are_refused(own_folder, value):
    write_generation(own_folder, suppress_tokens=value)
    with pytest.raises(CheckpointError, match="suppress_tokens in generation_config"):
        small_engine(own_folder)
