"""A Ray cluster of two nodes that never leaves loopback. Import this before Ray."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from unittest import mock

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system it keeps Ray from probing a public address for its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray would write one to ~/.ray

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

LOOPBACK = "127.0.0.1"


def add_node(cluster, **options):
    """Each has room for one replica. Its GPU is only a name, so the replica runs on the CPU."""
    defaults = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False, "no_monitor": True}
    return cluster.add_node(node_ip_address=LOOPBACK, **defaults | options)


@contextmanager
def two_nodes():
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too soon"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short, for sockets
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, JAX_PLATFORMS="cpu"),
        # Even with the dashboard and usage reports off, it asks clouds' metadata addresses.
        mock.patch.object(Node, "start_api_server"),
    ):
        cluster = Cluster()
        try:
            add_node(cluster), add_node(cluster)
            os.environ["RAY_ADDRESS"] = cluster.address
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def node_id(engine):
    return ray.get_runtime_context().get_node_id()


def visible_gpus(engine):
    return os.environ.get("CUDA_VISIBLE_DEVICES")
