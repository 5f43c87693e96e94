"""Builds a head from its oracle's config, and compares their logits."""

import json

import numpy as np

from jaxllm.models import build_model
from jaxllm.models.drafts.choice import build_head
from jaxllm.models.hf_config.config import HFConfig
from tests.support.drafts import NUM_DRAFTS
from tests.support.families import VOCAB_SIZE
from tests.support.helpers import TOLERANCE


def target_fields(oracle):
    return json.loads(oracle.config.to_json_string())


def build(method, target_fields, draft_fields, stored_names=None, num_drafts=NUM_DRAFTS):
    """The abstract target and its head."""
    config, own = HFConfig(target_fields), draft_fields and HFConfig(draft_fields)
    target = build_model(config, "float32")
    return target, build_head(method, target, config, own, num_drafts, stored_names)


def by_token_id(logits, ids):
    """What a head gives its chooser, as `[sequence, vocab]`. Unscored tokens have -inf."""
    if ids is None:
        return np.asarray(logits)
    full = np.full((len(logits), VOCAB_SIZE), -np.inf, np.float32)
    np.put_along_axis(full, np.broadcast_to(ids, logits.shape), np.asarray(logits), axis=1)
    return full


def assert_logits_match(oracle, token_ids, drafts, logits):
    expected = oracle.logits(token_ids, drafts)
    assert np.ptp(expected[np.isfinite(expected)]) > 1
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE, rtol=0)
