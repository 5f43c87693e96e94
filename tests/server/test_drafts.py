"""A server whose model has a draft."""

import shutil

import pytest

from tests.support.servers import SMALL, run_serve_command

pytestmark = pytest.mark.slow


def test_it_counts_drafts_and_reads_none_from_outside_the_weights_dir(tiny_folder, own_folder):
    def use(server):
        body = {"prompt": "hello", "max_tokens": 13, "temperature": 0, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).is_success
        # The model drafts for itself, so it is always right.
        drafts = server.metric("spec_decode_num_drafts_total")
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < drafts < accepted <= server.metric("spec_decode_num_draft_tokens_total")
        name = "spec_decode_num_accepted_tokens_per_pos_total"
        assert (server.metric(name, position="0"), server.metric(name)) == (drafts, accepted)

        inner = shutil.copytree(tiny_folder, own_folder / "draft_model")
        assert server.http.post("/update_weights", json={"path": "."}).is_success
        (inner / "model.safetensors").unlink()
        (inner / "model.safetensors").symlink_to(tiny_folder / "model.safetensors")
        assert server.http.post("/update_weights", json={"path": "."}).status_code == 403

    flags = ["--spec-model", str(tiny_folder), "--spec-tokens", "2", "--enable-sleep-mode"]
    flags += ["--weights-dir", str(own_folder), *SMALL, "--max-num-seqs", "1"]
    # Or the engine would see that so large a draft cannot pay.
    flags += ["-sc.num_speculative_tokens_per_batch_size", "[[1, 1, 2]]"]
    run_serve_command([str(tiny_folder), *flags], use)
