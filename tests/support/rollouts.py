"""An engine's samples in a trainer's rows, with the log-probabilities that the engine gave."""

from typing import NamedTuple

import numpy as np

from jaxllm import SamplingParams
from tests.support.training import segments_of

ENGINE = {"batch_invariant": True, "logprobs_mode": "processed_logprobs"}


class Rollouts(NamedTuple):
    tokens: np.ndarray
    options: dict  # for `token_logprobs`
    logprobs: np.ndarray  # NaN where the engine gave none at the row's temperature
    routed_experts: np.ndarray | None

    def count_differences(self, logprobs):
        is_given = ~np.isnan(self.logprobs)
        actual, expected = np.asarray(logprobs)[is_given], self.logprobs[is_given]
        assert np.count_nonzero(expected) > 8
        return np.count_nonzero(actual != expected)


def roll_out(llm, segment_ids, temperatures, vocab_size, lora_request=None):
    """The first half of each segment is a random prompt, and the engine samples the rest."""
    rng, segments = np.random.default_rng(0), list(segments_of(segment_ids))
    tokens = rng.integers(vocab_size, size=segment_ids.shape)
    segments = [(row, x.start, (x.start + x.stop + 1) // 2, x.stop) for row, x in segments]
    prompts = [{"prompt_token_ids": tokens[row, a:b].tolist()} for row, a, b, _ in segments]
    fixed = {"seed": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    params = [
        SamplingParams(temperature=temperatures[row], max_tokens=max(1, c - b), **fixed)
        for row, _, b, c in segments
    ]
    outputs = llm.generate(prompts, params, lora_request=lora_request, use_tqdm=False)
    logprobs, routes = np.zeros(tokens.shape, np.float32), None
    for (row, a, b, c), output in zip(segments, outputs, strict=True):
        [sample] = output.outputs
        tokens[row, b:c] = sample.token_ids[: c - b]
        entries = [*output.prompt_logprobs[1:], *sample.logprobs]
        pairs = zip(entries, tokens[row, a + 1 : c], strict=False)
        logprobs[row, a + 1 : c] = [x[id_].logprob for x, id_ in pairs]
        if temperatures[row] != 1:  # a prompt is scored without it
            logprobs[row, a + 1 : b] = np.nan
        if (own := sample.routed_experts) is not None:
            routes = np.full((*tokens.shape, *own.shape[1:]), -1) if routes is None else routes
            routes[row, a : a + len(own)] = own
    options = {"segment_ids": segment_ids, "temperature": np.array(temperatures, np.float32)}
    return Rollouts(tokens, options, logprobs[:, 1:], routes)
