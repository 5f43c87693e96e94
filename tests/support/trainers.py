"""transformers as the oracle of what the engine gives a trainer."""

import inspect

import numpy as np
import torch

from tests.support.helpers import TOLERANCE


def assert_follows_spans(output, models):
    """`models` is by version. Where a span says so, one takes over the cache of the one before."""
    [sample], num_prompt, cache = output.outputs, len(output.prompt_token_ids), None
    token_ids, reported, expected = output.prompt_token_ids + sample.token_ids, [], []
    for span in sample.weight_versions:
        for index in range(span.start, span.end):
            end = num_prompt + index
            is_afresh = index == span.start and span.kept_from is None
            new = torch.tensor([token_ids[0 if is_afresh else end - 1 : end]])
            with torch.no_grad():
                model, cache = models[span.version], None if is_afresh else cache
                result = model(input_ids=new, use_cache=True, **{_cache_name(model): cache})
            cache, row = getattr(result, _cache_name(model)), result.logits[0, -1].log_softmax(-1)
            reported += [x.logprob for x in sample.logprobs[index].values()]
            expected += row[list(sample.logprobs[index])].tolist()
    assert sample.weight_versions[-1].end == len(sample.token_ids)
    np.testing.assert_allclose(reported, expected, atol=TOLERANCE)


def _cache_name(model):
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def reference_routes(model, token_ids):
    """`[position, layer, choice]`, with each token's experts in ascending order."""
    by_layer, hooks = [], []
    for name, module in model.named_modules():
        if name.endswith("feed_forward.router"):  # Llama 4's scores are 0 for the others
            note = lambda _, __, out: by_layer.append(out[0].nonzero()[:, 1])  # noqa: E731
            hooks.append(module.register_forward_hook(note))
        elif name.endswith(".experts") and "feed_forward" not in name:
            hooks.append(module.register_forward_pre_hook(lambda _, x: by_layer.append(x[1])))
    with torch.no_grad():
        model(input_ids=torch.tensor([token_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(np.stack([x.reshape(len(token_ids), -1) for x in by_layer], axis=1))


def assert_routes_match(outputs, model, start=0):
    assert outputs
    for output in outputs:
        for sample in output.outputs:
            expected = reference_routes(model, output.prompt_token_ids + sample.token_ids[:-1])
            np.testing.assert_array_equal(np.sort(sample.routed_experts), expected[start:])
