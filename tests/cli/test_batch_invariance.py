"""Each way of asking a server for batch invariance."""

import pytest

from tests.support.exhaustive import in_ci
from tests.support.servers import SMALL, run_serve_command

pytestmark = pytest.mark.slow

PROMPTS = [list(range(start, start + length)) for start, length in ((3, 21), (40, 45), (90, 9))]


@pytest.mark.parametrize("way", in_ci(["file"], ["flag", "variable"]))
def test_logprobs_are_the_same_alone_and_in_a_batch(way, tiny_folder, tmp_path, monkeypatch):
    (config := tmp_path / "config.yaml").write_text("batch-invariant: true")
    flags = {"file": ["--config", str(config)], "flag": ["--batch-invariant"], "variable": []}
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(way == "variable")))

    def compare(server):
        def logprobs(prompts):
            options = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
            reply = server.client.completions.create(model="", prompt=prompts, **options)
            return [choice.logprobs.token_logprobs for choice in reply.choices]

        together = logprobs(PROMPTS)
        assert list(map(len, together)) == [16] * 3
        assert [logprobs(prompt)[0] for prompt in PROMPTS] == together

    run_serve_command([str(tiny_folder), *SMALL, *flags[way]], compare)
