import gc
import os
import shutil
import signal
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from unittest import mock

if sys.__stdin__ is None:  # it is closed, and IPython, which Flax imports, asks for its encoding
    sys.__stdin__ = open(os.devnull)  # noqa: SIM115

import jax
import pytest

import jaxllm  # noqa: F401  # selects the allocator, which must happen before JAX starts

jax.config.update("jax_num_cpu_devices", 4)

# Scripts in subprocesses import from tests.support, whichever folder they run in.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

# A shell's `&` leaves SIGINT ignored, and the processes that tests signal would inherit that.
for number, usual in {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}.items():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, usual)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, the tests of a file share a worker, and so their fixtures."""
    are_slow = defaultdict(list)
    for item in items:
        are_slow[item.path].append(bool(item.get_closest_marker("slow")))
        if config.pluginmanager.hasplugin("xdist") and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
    # Files go by their share of slow tests, or one worker would idle at the end.
    shares = {path: fmean(marks) for path, marks in are_slow.items()}
    items.sort(key=lambda item: -shares[item.path])


def pytest_collection_finish():
    """Or each full collection would walk all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def short_collections(request):
    """Counting live bytes collects garbage each time, which would walk all that JAX has cached."""
    if hasattr(request.module, "live_bytes"):
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Engines of one shape share their programs, and the user's own cache stays untouched."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)  # for subprocesses
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Stored programs are keyed by the source on disk, which says nothing of a test's patches.
    with mock.patch("jaxllm.runtime.program_store._private_folder", return_value=None):
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with a tokenizer and a chat template."""
    # Imported here, since the kernel tests also run where torch is absent.
    from tests.support.families import make_reference
    from tests.support.scripted import save_tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    make_reference("llama").save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def shared_llm(tiny_folder):
    """One engine for all of a file's tests."""
    from tests.support.helpers import small_engine

    with small_engine(tiny_folder) as llm:
        yield llm


@pytest.fixture(scope="session")
def adapted(tmp_path_factory):
    from tests.support.adapted import Adapted
    from tests.support.families import make_variant

    return Adapted(tmp_path_factory.mktemp("adapted"), make_variant("llama"))


@pytest.fixture
def own_folder(tiny_folder, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiny_folder, tmp_path / "model")
