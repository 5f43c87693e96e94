"""Keeps compiled programs on disk, under keys that need no tracing.

JAX's own cache is keyed by the lowered text, which takes a second or more for each step's program.
"""

import hashlib
import os
import pickle
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from jaxllm._reporting import logger
from jaxllm.runtime import surroundings
from jaxllm.runtime.compile_cache import enable_disk_cache, without_jax_cache
from jaxllm.runtime.devices import Devices, Program
from jaxllm.runtime.fingerprint import Fingerprints, UnknownValueError

_DEFAULT_MAX_BYTES = 2**32
_CHECKSUM_BYTES = 32

Options = dict[str, Any] | None  # XLA's


class ProgramStore:
    """For any thread. Where it is off, a key is None, and JAX's cache does what it can."""

    def __init__(self, devices: Devices) -> None:
        self._client_and_devices = devices.local[0].client, list(devices.mesh.devices.flat)
        self._fingerprints = Fingerprints()
        self._folder, self._has_warned, self._has_grown = _private_folder(), False, False
        self._process = surroundings.describe_process(devices) if self._folder else None

    def key(self, program: Program, name: str, options: Options) -> str | None:
        if not self._folder:
            return None
        try:
            own = self._fingerprints.of(program)
        except UnknownValueError as error:
            logger.debug("%s is not stored, since it depends on %s", name, error)
            return None
        text = repr((own, options, self._process, surroundings.describe_settings()))
        return f"{name}-{hashlib.sha256(text.encode()).hexdigest()}"

    def load(self, key: str | None) -> Compiled | None:
        if not (key and self._folder):
            return None
        try:
            content, in_tree, out_tree = pickle.loads(zlib.decompress(_read(self._folder / key)))
            return serialize_executable.deserialize_and_load(
                content, in_tree, out_tree, *self._client_and_devices
            )
        except FileNotFoundError:
            return None
        except Exception as error:
            logger.warning("replacing the compile cache's entry %s: %s", key, error)
            return None

    def compile(self, key: str | None, lowered: Lowered, options: Options) -> Compiled:
        if not (key and self._folder):
            return lowered.compile(options)
        with without_jax_cache():
            compiled = lowered.compile(options)
        try:
            content = zlib.compress(pickle.dumps(serialize_executable.serialize(compiled)), 1)
            if surroundings.runs_source_on_disk():  # kernels are imported as they are traced
                _write(self._folder / key, content)
                self._has_grown = True
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("compiled programs will not be kept between runs: %s", error)
        return compiled

    def trim(self) -> None:
        """Removes the least recently used entries that are beyond the limit."""
        if not (self._folder and self._has_grown):
            return
        self._has_grown, limit = False, jax.config.values["jax_compilation_cache_max_size"]
        room, entries = _DEFAULT_MAX_BYTES if limit < 0 else limit, []
        for path in self._folder.glob("*"):
            with suppress(OSError):  # another process is trimming too
                entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                with suppress(OSError):
                    path.unlink()


def _private_folder() -> Path | None:
    """It lies in JAX's cache, which several users may share."""
    enable_disk_cache()
    settings = jax.config.values
    root = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if not root or "://" in str(root) or not settings["jax_compilation_cache_max_size"]:
        return None
    folder = Path(root).absolute() / f"jaxllm-programs-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder.stat())
    except OSError as error:
        logger.warning("every start will trace its programs, without %s: %s", folder, error)
        return None
    return folder if surroundings.runs_source_on_disk() else None


def _require_private(status: os.stat_result) -> None:
    """Loading an entry runs its code."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError("another user owns it, or may write to it")


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    return hashlib.sha256(path.name.encode() + hashlib.sha256(content).digest()).digest()


def _read(path: Path) -> memoryview:
    with path.open("rb") as file:
        _require_private(os.fstat(file.fileno()))
        checksum, content = file.read(_CHECKSUM_BYTES), memoryview(file.read())
    if checksum != _checksum(path, content):
        raise ValueError("its checksum is wrong")
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return content


def _write(path: Path, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([_checksum(path, content), content])
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
