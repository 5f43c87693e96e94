"""`jaxllm chat` with pictures."""

import io
import re

import pytest

from jaxllm import LLM
from jaxllm.cli import main
from tests.support.pictures import picture_file
from tests.support.seeing import IDEFICS3
from tests.support.towers import save_media_model

A, B = picture_file(56, 40), picture_file(20, 37)
SMALL = ["--max-model-len", "512", "--max-num-seqs", "2", "--max-num-batched-tokens", "16"]


@pytest.mark.slow
def test_pictures_go_with_the_next_message_and_stay_in_the_history(tmp_path, monkeypatch, capsys):
    save_media_model(IDEFICS3, tmp_path)
    for name, data in {"a.png": A, "my b.png": B, "cut.png": A[:999]}.items():
        (tmp_path / name).write_bytes(data)
    lines = ["One", "/image cut.png", "Lost", "/image absent", "/audio a.png", "/image my b.png"]
    terminal = io.StringIO("\n".join([*lines, r"/image my\ b.png", "Two", "/clear", "Three"]))
    terminal.isatty = lambda: True
    sent, stream_chat = [], LLM.stream_chat

    def watched(llm, messages, params):
        sent.append([x["content"] for x in messages if x["role"] == "user"])
        return stream_chat(llm, messages, params)

    monkeypatch.setattr(LLM, "stream_chat", watched)
    monkeypatch.setattr("sys.stdin", terminal)
    monkeypatch.chdir(tmp_path)
    assert main(["chat", ".", "--image", "a.png", "--max-tokens", "1", *SMALL]) == 0

    def content(text, *files):
        return [*({"type": "image", "image": x} for x in files), {"type": "text", "text": text}]

    assert sent[2:] == [[content("One", A), content("Two", B, B)], ["Three"]]
    errors = re.findall("jaxllm: error: (.*)", capsys.readouterr().err)
    for error, words in zip(errors, ("damaged", "No such file", "takes no audio"), strict=True):
        assert words in error


def test_a_missing_picture_is_found_before_the_model_loads(capsys):
    assert main(["chat", "./nowhere", "--image", "absent.png", "--prompt", "Hi"]) == 1
    assert "cannot read 'absent.png'" in capsys.readouterr().err
