"""Replicas import this, so it must not import torch."""

import gc

from jaxllm.engine.requests.request import LoadedAdapter


def num_adapters(_engine):
    """That anything in this process still holds."""
    gc.collect()
    return sum(type(x) is LoadedAdapter for x in gc.get_objects())
