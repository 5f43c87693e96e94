"""How generation ends, and what text it shows, on a model that follows scripts."""

import pytest

from jaxllm import SamplingParams
from tests.support.engine import assert_nothing_held
from tests.support.helpers import edit_json, generate, small_engine
from tests.support.scripted import TOKENIZER, byte_ids, ids, save_scripted

NAN, NO_TEXT = 298, 299
STORY = ids("1", " once", " upon", " a", " time", "</s>", "hello", "<eot>", "z", "z")
SCRIPTS = {
    "story": STORY,
    "stop": ids("2", "EN", "D!x", "y", "y"),
    "enough": ids("3", "E", "N", "ough", "</s>"),
    "unicode": ids("4") + byte_ids("中😀") + ids("</s>"),
    "padding": ids("5", "<pad>", "<pad>"),
    "unknown": [*ids("6"), NO_TEXT, NO_TEXT],
    "junk": [*ids("8", "ÿ", "þ"), 297, *ids("ñ", "ģ", "j", "</s>")],  # bytes FF FE, no text, F1 81
    "held": ids("9", "O", "K", "<eot>"),
    "nan": [*ids("7", "q"), NAN],
}


@pytest.fixture(scope="module")
def shared_llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    save_scripted(folder, SCRIPTS.values(), NAN)
    edit_json(folder / "generation_config.json", eos_token_id=ids("<eot>"))
    with small_engine(folder) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert_nothing_held(shared_llm)


@pytest.fixture
def say(llm):
    """Runs a script, and checks that streaming it gives the same."""

    def say(script, **fields):
        prompt = {"prompt_token_ids": SCRIPTS[script][:1] if isinstance(script, str) else script}
        params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | fields)
        whole = generate(llm, prompt, params)[0].outputs[0]
        deltas = [output.outputs[0] for output in llm.stream(prompt, params)]
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [id_ for delta in deltas for id_ in delta.token_ids] == whole.token_ids
        reasons = [delta.finish_reason for delta in deltas]
        assert reasons == [None] * (len(deltas) - 1) + [whole.finish_reason]
        whole.pieces = [delta.text for delta in deltas]
        return whole

    return say


def ending(sample):
    return sample.text, sample.finish_reason, sample.stop_reason


def test_the_eos_of_the_tokenizer_and_of_the_generation_config_both_stop(say):
    assert ending(say("story")) == (" once upon a time", "stop", None)
    assert say("story").token_ids == STORY[1:6]
    assert ending(say(ids("</s>"))) == ("hello", "stop", None)


def test_ignore_eos_disables_every_eos(say):
    assert ending(say("story", ignore_eos=True, max_tokens=9)) == (
        " once upon a timehellozz",
        "length",
        None,
    )
    shown = say("story", ignore_eos=True, max_tokens=7, skip_special_tokens=False)
    assert shown.text == " once upon a time</s>hello<eot>"


def test_stop_token_ids(say):
    [stop] = ids(" a")
    assert ending(say("story", stop_token_ids=[stop], ignore_eos=True)) == (
        " once upon",
        "stop",
        stop,
    )
    assert (
        say("story", stop_token_ids=[stop], include_stop_str_in_output=True).text == " once upon a"
    )


def test_a_stop_string_is_held_back_and_cut(say):
    sample = say("stop", stop="END")
    assert (ending(sample), sample.token_ids) == (("", "stop", "END"), ids("EN", "D!x"))
    assert say("stop", stop=["!x", "ND"], include_stop_str_in_output=True).text == "END"


def test_held_text_is_released_when_it_does_not_match(say):
    assert say("enough", stop=["END"]).pieces == ["", "", "ENough", ""]
    assert say("enough", stop=["oughT"]).pieces == ["E", "N", "", "ough"]
    assert say("held", stop=["OKAY"]).pieces == ["", "", "OK"]
    assert ending(say("enough", stop=["END"], max_tokens=2)) == ("EN", "length", None)


def test_min_tokens_outranks_stops(say):
    assert say("story", min_tokens=4).token_ids == STORY[1:6]
    longer = say("story", min_tokens=5, logit_bias={ids("z")[0]: 1})
    assert longer.text.startswith(" once upon a timezz")
    assert say("story", min_tokens=2, stop=["o", "im"]).text == " once upon a t"


def test_characters_split_over_tokens(say):
    assert say("unicode").pieces == ["", "", "中", "", "", "", "😀", ""]
    for count in range(1, 8):
        sample = say("unicode", max_tokens=count)
        assert sample.text == TOKENIZER.decode(sample.token_ids)


def test_invalid_bytes_and_ids_without_text_harm_no_neighbour(llm, say):
    prompts = [{"prompt_token_ids": SCRIPTS[name][:1]} for name in ("story", "junk", "unicode")]
    outputs = generate(llm, prompts)
    expected = [" once upon a time", "\ufffd" * 3 + "j", "中😀"]
    assert [output.outputs[0].text for output in outputs] == expected
    assert say("junk").text == expected[1]


def test_max_model_len_ends_a_request(say):
    sample = say(ids("z") * 509, max_tokens=None)
    assert ending(sample) == ("zzz", "length", None)


@pytest.mark.parametrize("script", ["padding", "unknown"])
def test_tokens_without_text_end_with_an_error(say, script):
    sample = say(script, max_tokens=None)
    assert (len(sample.token_ids), sample.finish_reason) == (256, "error")
    assert "256 tokens in a row decoded to no text" in sample.stop_reason
    assert say(script, max_tokens=300, ignore_eos=True).finish_reason == "length"


def test_without_detokenize_there_is_no_text(say):
    assert ending(say("padding", max_tokens=300, detokenize=False)) == ("", "length", None)


def test_non_finite_logits_end_only_their_own_request(llm):
    poisoned = [NAN] + ids("z") * 70
    prompts = [STORY[:1], SCRIPTS["nan"][:1], poisoned, STORY[:2]]
    params = SamplingParams(seed=0, top_k=5, top_p=0.5, logprobs=1, prompt_logprobs=1)
    for _ in range(2):
        outputs = generate(llm, [{"prompt_token_ids": prompt} for prompt in prompts], params)
        story, late, early, rest = (output.outputs[0] for output in outputs)
        assert (story.text, rest.text) == (" once upon a time", " upon a time")
        assert (late.token_ids, early.token_ids) == (SCRIPTS["nan"][1:], [])
        for sample in (late, early):
            assert sample.finish_reason == "error"
            assert "non-finite logits" in sample.stop_reason
    assert generate(llm, {"prompt_token_ids": poisoned})[0].num_cached_tokens == 0
