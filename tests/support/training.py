"""Packed rows, and the comparison of a trainer's module with transformers."""

import jax
import numpy as np
from flax import nnx

import jaxllm
from jaxllm.layers.linear import Linear


def load(folder, dtype="float32", **options):
    return jaxllm.load_model(folder, dtype=dtype, use_tqdm_on_load=False, **options)


def load_reference(reference, folder, **options):
    reference.save_pretrained(folder)
    return load(folder, **options)


def random_segment_ids(rng, num_rows, length):
    """Segments of any length, with padding before, between and after some of them."""
    segment_ids = np.zeros((num_rows, length), np.int32)
    for row in segment_ids:
        cuts = np.sort(rng.choice(np.arange(1, length - 1), rng.integers(1, 5), replace=False))
        for index, run in enumerate(np.split(row, sorted({*cuts, cuts[0] + rng.integers(2)})), 1):
            run[:] = index * (rng.random() < 0.75)
    return segment_ids


def segments_of(segment_ids):
    """The row and the slice of each. Ids must not repeat within a row."""
    for row, ids in enumerate(segment_ids):
        for own in np.unique(ids[ids > 0]):
            places = np.flatnonzero(ids == own)
            yield row, slice(places[0], places[-1] + 1)


def wrap_all(model, leaving=()):
    """Puts Flax's adapters around projections, and returns them by name."""
    adapters, rngs, small = {}, nnx.Rngs(0), nnx.initializers.normal(0.05)
    for path, layer in list(nnx.iter_modules(model)):
        for name, base in sorted(vars(layer).items()):
            if isinstance(base, Linear) and name not in leaving:
                sizes = base.in_size, 2, base.out_size
                adapter = nnx.LoRA(*sizes, base_module=base, b_initializer=small, rngs=rngs)
                adapters[".".join(map(str, (*path, name)))] = adapter
                setattr(layer, name, adapter)
    return adapters


def by_name(state):
    return {".".join(map(str, path)): x[...] for path, x in nnx.to_flat_state(nnx.state(state))}


@jax.jit
def logprobs_and_gradients(model, tokens, weights, **options):
    """The gradients are those of the weighted sum."""

    def total(model):
        logprobs = model.token_logprobs(tokens, **options)
        return (logprobs * weights).sum(), logprobs

    gradients, logprobs = nnx.grad(total, has_aux=True)(model)
    return logprobs, by_name(gradients)


def reference_results(reference, tokens, weights, segment_ids, temperature=1.0):
    """The same from transformers, which gets each sequence by itself."""
    import torch

    logprobs = torch.zeros(weights.shape, device=reference.device)
    for row, own in segments_of(segment_ids):
        ids = torch.tensor(tokens[row, own], device=reference.device).long()
        logits = reference(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        own_logprobs = (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])
        logprobs[row, own.start : own.stop - 1] = own_logprobs[:, 0]
    names, parameters = zip(*reference.named_parameters(), strict=True)
    total = (logprobs * torch.tensor(weights, device=reference.device)).sum()
    gradients = torch.autograd.grad(total, parameters, allow_unused=True)
    return logprobs.detach().cpu().numpy(), {
        name.replace("language_model.", ""): x.float().cpu().numpy()
        for name, x in zip(names, gradients, strict=True)
        if x is not None
    }


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30)


def assert_same_results(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual[0], expected[0], atol=tolerance)
    assert all(np.isfinite(x).all() for x in actual[1].values())
    for name, gradient in expected[1].items():
        assert relative_error(actual[1][name], gradient) < tolerance, name
