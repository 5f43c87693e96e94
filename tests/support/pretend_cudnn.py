"""Lets cuDNN's attention be lowered without a GPU."""

from contextlib import contextmanager
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn

import pallas_kernels.cudnn


@contextmanager
def pretend_cudnn(capability=9.0):
    """JAX's own checks of shapes and dtypes still run."""
    with (
        mock.patch.object(pallas_kernels.cudnn, "_compute_capability", return_value=capability),
        mock.patch.object(cudnn, "check_cudnn_version", return_value=91500),
        mock.patch.object(cudnn, "check_compute_capability", lambda x: capability >= float(x)),
    ):
        yield
