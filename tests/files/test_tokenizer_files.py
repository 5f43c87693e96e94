"""Tokenizers in each form that is published, against the library that each form was made for."""

import json

import pytest
import sentencepiece
import tiktoken
import transformers

from jaxllm import CheckpointError, InvalidArgumentError
from jaxllm.files.contents.tokenizer_files import read_chat_templates, read_tokenizer
from jaxllm.files.export.convert import convert
from jaxllm.files.folder import ModelFolder
from jaxllm.text.chat_template import render_chat
from tests.support.folders import HELLO, open_files
from tests.support.helpers import edit_json, greedy, small_engine
from tests.support.rendering import call, render
from tests.support.vocabularies import (
    PATTERNS,
    awkward_texts,
    ranks,
    tekken_file,
    tiktoken_file,
    train_sentencepiece,
)

LLAMA4_PATTERN = (
    PATTERNS["tekken"]
    .replace(r"+|[^", r"+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^", 1)
    .replace(r"*|\p{N}|", r"*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|")
)


def llama_config(marker="<|start_header_id|>", first_id=900):
    special = enumerate(["<|begin_of_text|>", "<|end_of_text|>", marker], first_id)
    return {"added_tokens_decoder": {id_: {"content": x, "special": True} for id_, x in special}}


def saved(folder, file_name, data, config=None):
    (folder / file_name).write_bytes(data)
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return read_tokenizer(ModelFolder(folder))


GEMMA = {
    **{"add_dummy_prefix": False, "user_defined_symbols": "<start_of_turn>,▁▁,▁▁▁▁,===="},
    **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>"},
}


@pytest.mark.parametrize("settings", [{}, GEMMA, {"byte_fallback": False}], ids=len)
def test_sentencepiece_needs_no_other_file(settings, tmp_path):
    data = train_sentencepiece(**settings)
    original = sentencepiece.SentencePieceProcessor(model_proto=data)
    tokenizer = saved(tmp_path, "tokenizer.model", data)
    assert tokenizer.eos_token_id == original.eos_id()
    for text in awkward_texts(1):
        expected = original.encode(text, add_bos=True)
        assert tokenizer.encode(text, True) == expected, text
        if original.unk_id() not in expected:
            assert tokenizer.decode(expected[1:]) == original.decode(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"legacy": True},
        {"add_prefix_space": False},
        {"add_bos_token": False},
        {"add_eos_token": True},
    ],
    ids=str,
)
def test_sentencepiece_follows_its_config_as_transformers_does(changes, tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<|im_end|>": 501, "<tool>": 500}')
    config = {"legacy": False, "add_bos_token": True, "eos_token": "<|im_end|>"} | changes
    tokenizer = saved(tmp_path, "tokenizer.model", train_sentencepiece(), config)
    original = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    for text in ("the aaa", "<s>the</s>The", "the<|im_end|>\naaa<tool>7"):
        assert tokenizer.encode(text, True) == original.encode(text), text
    assert tokenizer.eos_token_id == 501
    assert tokenizer.special_ids == set(original.all_special_ids)


def test_the_config_makes_gemmas_turn_marks_special(tmp_path):
    config = {"added_tokens_decoder": {4: {"content": "<start_of_turn>", "special": True}}}
    tokenizer = saved(tmp_path, "tokenizer.model", train_sentencepiece(**GEMMA), config)
    assert tokenizer.encode("<start_of_turn>", True) == [2, 4]
    assert tokenizer.special_ids == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("marker", "pattern"),
    [("<|start_header_id|>", PATTERNS["llama-bpe"]), ("<|header_start|>", LLAMA4_PATTERN)],
    ids=["llama3", "llama4"],
)
def test_llamas_tiktoken_file(marker, pattern, tmp_path):
    special = {"<|begin_of_text|>": 900, "<|end_of_text|>": 901, marker: 902}
    original = tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=ranks(), special_tokens=special
    )
    data = tiktoken_file().replace(b"\n", b"\r\n")
    tokenizer = saved(tmp_path, "tokenizer.model", data, llama_config(marker))
    for text in [*awkward_texts(1), f"a {marker} b"]:
        expected = original.encode(text, allowed_special="all")
        assert tokenizer.encode(text, True) == [900, *expected], text
        assert tokenizer.decode(expected) == text
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (901, {900, 901, 902})


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]], ids=bool)
def test_tekken(listed, tmp_path):
    used = {text: rank for text, rank in ranks().items() if rank < 800}
    original = tiktoken.Encoding(
        "", pat_str=PATTERNS["tekken"], mergeable_ranks=used, special_tokens={}
    )
    special = listed and [{"rank": rank, "token_str": x} for rank, x in enumerate(listed)]
    tokenizer = saved(tmp_path, "tekken.json", tekken_file(special))
    for text in awkward_texts(1):
        expected = [30 + id_ for id_ in original.encode(text)]
        assert tokenizer.encode(text, True) == [1, *expected], text
        assert tokenizer.decode(expected) == text
    assert tokenizer.decode([3, 4, 29]) == f"[INST][{'THINK' if listed else '/INST'}]<SPECIAL_29>"
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (2, set(range(30)))


def test_tekken_implies_mistrals_chat_format(tmp_path):
    """The text is what mistral-common makes of these messages."""
    (tmp_path / "tekken.json").write_bytes(tekken_file())
    roles = ["system", "user", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"{index} "} for index, role in enumerate(roles)]
    template = read_chat_templates(ModelFolder(tmp_path))["default"]
    options = {"add_generation_prompt": True, "continue_final_message": False}
    assert render_chat(template, messages, variables={}, **options) == (
        "<s>[SYSTEM_PROMPT]0 [/SYSTEM_PROMPT][INST]1 \n\n2 [/INST]3</s>[INST]4 [/INST]"
    )
    with pytest.raises(InvalidArgumentError, match="only the roles"):
        render_chat(template, [*HELLO, {"role": "x", "content": "y"}], variables={}, **options)


_DECLARED = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)
_RESULT = "[TOOL_RESULTS]{}[/TOOL_RESULTS]".format
_FIRST, _SECOND = _RESULT("aaaaaaaaa[TOOL_CONTENT]1"), _RESULT("bbbbbbbbb[TOOL_CONTENT]2")
# What mistral-common 1.13 makes of the conversation below.
WITH_TOOLS = {
    "v7": '<s>[INST]hi[/INST]So[TOOL_CALLS][{"name": "f", "arguments": {"x": "é"}, "id": '
    '"aaaaaaaaa"}, {"name": "f", "arguments": {}, "id": "bbbbbbbbb"}]</s>'
    f"{_SECOND}{_FIRST}Done</s>{_DECLARED}[INST]hi[/INST]",
    "v11": '<s>[INST]hi[/INST]So[TOOL_CALLS]f[CALL_ID]aaaaaaaaa[ARGS]{"x": "é"}'
    "[TOOL_CALLS]f[CALL_ID]bbbbbbbbb[ARGS]{}</s>"
    f"{_FIRST}{_SECOND}Done</s>{_DECLARED}[INST]hi[/INST]",
    "v13": f"<s>{_DECLARED}[INST]hi[/INST]So"
    '[TOOL_CALLS]f[ARGS]{"x": "é"}[TOOL_CALLS]f[ARGS]{}</s>'
    f"{_RESULT(1)}{_RESULT(2)}Done</s>[INST]hi[/INST]",
}


@pytest.mark.parametrize("version", WITH_TOOLS)
def test_each_tekken_version_has_its_format_for_tools(version, tmp_path):
    (tmp_path / "tekken.json").write_bytes(tekken_file(version=version))
    template = read_chat_templates(ModelFolder(tmp_path))["default"]
    tools = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "f"}}]

    def prompt(first_id, second_id):
        calls = [call("f", '{"x":"é"}') | {"id": first_id}, call("f", "") | {"id": second_id}]
        messages = [
            *HELLO,
            {"role": "assistant", "content": "So", "tool_calls": calls},
            {"role": "tool", "content": "2", "tool_call_id": second_id},
            {"role": "tool", "content": "1", "tool_call_id": first_id},
            {"role": "assistant", "content": "Done"},
            *HELLO,
        ]
        return render(template, messages, tools=tools)

    assert prompt("a" * 9, "b" * 9) == WITH_TOOLS[version]
    # Other clients' ids are shortened to the nine characters that the model knows.
    assert len(prompt("call_" + "a" * 24, "call_" + "b" * 24)) == len(WITH_TOOLS[version])


def test_an_engine_chats_with_nothing_but_tekken(own_folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (own_folder / name).unlink()
    (own_folder / "tekken.json").write_bytes(tekken_file(default_vocab_size=286))
    with small_engine(own_folder, skip_tokenizer_init=False) as llm:
        [output] = llm.chat(HELLO, greedy(2), use_tqdm=False)
    assert output.prompt_token_ids == [1, 3, 30 + ranks()[b"h"], 30 + ranks()[b"i"], 4]


BAD_FILES = {
    "incomplete, or neither": lambda: ("tokenizer.model", train_sentencepiece()[:3000]),
    "nor a tiktoken file": lambda: ("tokenizer.model", b""),
    "Git LFS": lambda: ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1"),
    "other than BPE": lambda: (
        "tokenizer.model",
        train_sentencepiece(model_type="char", hard_vocab_limit=False),
    ),
    "remove_extra_whitespaces": lambda: (
        "tokenizer.model",
        train_sentencepiece(remove_extra_whitespaces=True),
    ),
    "special tokens of Llama 3 or 4": lambda: ("tokenizer.model", tiktoken_file()),
    "has the id 950": lambda: ("tokenizer.model", tiktoken_file(), llama_config(first_id=950)),
    "entry 899": lambda: ("tokenizer.model", tiktoken_file()[:-3], llama_config()),
    "default_vocab_size": lambda: ("tekken.json", tekken_file(default_vocab_size=10**9)),
    "special_tokens": lambda: ("tekken.json", tekken_file(version="v13")),
    "256 bytes": lambda: ("tekken.json", tekken_file(default_vocab_size=100)),
    "not a tokenizer": lambda: ("tekken.json", tekken_file(pattern="(")),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_file_that_would_give_wrong_ids_names_itself(message, tmp_path):
    file_name, *rest = BAD_FILES[message]()
    with pytest.raises(CheckpointError, match=f"{file_name}.*{message}"):
        saved(tmp_path, file_name, *rest)


@pytest.mark.parametrize("file_name", ["tekken.json", "tokenizer.model"])
def test_a_checkpoint_keeps_such_a_tokenizer(own_folder, tmp_path, file_name):
    (own_folder / "tokenizer.json").unlink()
    data = tekken_file() if file_name == "tekken.json" else train_sentencepiece()
    (own_folder / file_name).write_bytes(data)
    checkpoint = convert(str(own_folder), str(tmp_path / "saved"), None, overwrite=False)
    assert open_files(checkpoint) == open_files(own_folder)


@pytest.mark.parametrize(
    "declared",
    [
        {"added_tokens_decoder": {"268": {"content": "<tool>", "special": False}}},
        {"added_tokens_decoder": {"268": {"content": "<tool>"}}, "pad_token": "<tool>"},
        {"additional_special_tokens": ["<tool>"]},
        {"extra_special_tokens": ["<tool>"]},
        {"extra_special_tokens": {"tool_token": "<tool>"}},
        {"pad_token": "<tool>"},
        {"pad_token": {"__type": "AddedToken", "content": "<tool>"}},
    ],
    ids=lambda declared: next(iter(declared)),
)
def test_tokens_declared_only_in_the_tokenizer_config(own_folder, declared):
    edit_json(own_folder / "tokenizer_config.json", eos_token="</s>", **declared)
    original = transformers.PreTrainedTokenizerFast.from_pretrained(own_folder)
    tokenizer, expected = read_tokenizer(ModelFolder(own_folder)), original.encode("a<tool>b")
    assert 268 in expected
    assert tokenizer.encode("a<tool>b", True) == expected
    assert tokenizer.special_tokens == original.special_tokens_map
    is_skipped = original.decode([268], skip_special_tokens=True) == ""
    assert (268 in tokenizer.special_ids) == is_skipped
