"""Keeps every replica at one version of the weights: updates, saves, and catching up."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxllm.errors import CheckpointError, InvalidArgumentError, JaxLLMError, ReplicaLostError
from jaxllm.files.folder import ModelFolder
from jaxllm.files.naming import Naming
from jaxllm.files.source import FACTORS, TensorSource
from jaxllm.files.tensors import StoredTensor, array_tensor
from jaxllm.replicas.engine import Identity, ReplicaEngine
from jaxllm.replicas.members import Members, Outcomes, answer
from jaxllm.replicas.replica import Backend, Replica
from jaxllm.runtime.devices import total_bytes
from jaxllm.runtime.threads import in_thread
from jaxllm.sleep.updater import Written

_COPY_BYTES = 2**28  # that a replica reads for another between two of its steps


class _Files(NamedTuple):
    """Files that held the language model's current weights when they were last read or written."""

    path: Path | None  # None is the checkpoint that replicas start from
    fingerprint: str


class SharedWeights:
    """For the front end's event loop, and one change at a time."""

    def __init__(
        self, members: Members, backend: Backend, naming: Naming, identity: Identity
    ) -> None:
        self._members, self._backend, self.naming = members, backend, naming
        self._files: _Files | None = _Files(None, identity.fingerprint)
        self.version, self._highest_version = "default", 0
        # A replica that starts from these files has the draft and towers, until one is updated.
        self._first_optional: str | None = identity.fingerprint
        # A replica that catches up after a merge takes the merged weights for its base.
        self._is_merged, self._bases_differ = identity.is_merged, False

    @asynccontextmanager
    async def shared(self, tensors: Sequence[StoredTensor]) -> AsyncIterator[list[StoredTensor]]:
        with ExitStack() as stack:
            share = partial(stack.enter_context, self._backend.sharing(tensors))
            yield await answer(in_thread("jaxllm-sharing", share))

    async def update(self, weights: list[StoredTensor] | Path, version: str | None) -> str:
        """No replica may be stepping. If it fails on one, all lack what any has overwritten."""
        members, version = self._members, version or str(self._highest_version + 1)
        is_merge = await answer(in_thread("jaxllm-looking", partial(_is_adapter, weights)))
        if is_merge and self._bases_differ:
            raise InvalidArgumentError(
                "a replica has caught up since an adapter was merged, and cannot take that adapter "
                "out again. Give update_weights the whole base first"
            )
        # Reading a trainer's sharded arrays runs collectives, which must not cross each other.
        takes_turns = self._backend.shares_devices_with_caller and not isinstance(weights, Path)
        outcomes = Outcomes[str]()
        for turn in [[x] for x in members.up] if takes_turns else [members.up]:
            done = await members.each(turn, ReplicaEngine.write_weights, weights, version)
            outcomes.results |= done.results
            outcomes.errors |= done.errors
            if done.errors:
                break
        tried = [*outcomes.results, *outcomes.errors]
        written = set((await members.each(tried, ReplicaEngine.latest_update)).results.values())
        self._is_merged |= is_merge and any(x.names for x in written)
        if any(self.naming.is_optional(name) for x in written for name in x.names):
            self._first_optional = None
        try:
            outcomes.require_some("update_weights")
            if len({x.fingerprint for x in written}) > 1:
                raise CheckpointError(f"the replicas found different weights at {weights}")
        except Exception:
            if names := {name for x in written for name in x.names}:
                self._files = None
            await members.insist(members.up, ReplicaEngine.forget_weights, names, self.version)
            raise
        latest, self._files = next(iter(written), Written()), None
        if isinstance(weights, Path) and latest.fingerprint and self._is_whole(latest):
            self._files = _Files(weights, latest.fingerprint)
        if not is_merge and self._is_whole(latest):
            self._is_merged = self._bases_differ = False
        self.version = version
        if version.isdecimal():
            self._highest_version = max(self._highest_version, int(version))
        return version

    async def save(self, target: Path) -> None:
        """One replica writes it, and all that see its files can wake from them."""
        members = self._members
        for member in members.complete or members.up:
            written = await members.each([member], ReplicaEngine.save_checkpoint, target)
            if written.require_success():
                break
        else:
            raise ReplicaLostError("every replica was lost during save_checkpoint")
        saved = await members.each([member], ReplicaEngine.fingerprint_of, target)
        for fingerprint in saved.results.values():
            self._files = _Files(target, fingerprint)
            others = [x for x in members.up if x is not member]
            await members.each(others, ReplicaEngine.adopt_saved, target, fingerprint)

    async def catch_up(self, replica: Replica) -> None:
        """Afterwards a replica that has just started holds the current weights, or lacks them."""
        files, forget = self._files, ReplicaEngine.forget_weights
        if files == (None, fingerprint := replica.started.result().fingerprint):
            return
        self._bases_differ |= self._is_merged
        outdated = self.naming.parameters() if fingerprint == self._first_optional else None
        await answer(replica.call(forget, outdated, self.version))
        if files and files.path and not await self._take_files(replica, files.path):
            await answer(replica.call(forget, None, self.version))
        await self._copy_missing(replica)

    async def _take_files(self, replica: Replica, path: Path) -> bool:
        with suppress(JaxLLMError):  # a loss shows again in the next call
            await answer(replica.call(ReplicaEngine.write_weights, path, self.version))
            latest = await answer(replica.call(ReplicaEngine.latest_update))
            return self._files == (path, latest.fingerprint)
        return False

    async def supply_missing(self) -> None:
        """Replicas that lack weights get them from one that has them, if there is one."""
        complete = self._members.complete
        for member in self._members.up if complete else ():
            if member not in complete and (replica := member.replica):
                try:
                    await self._copy_missing(replica)
                except Exception as error:
                    self._members.lose(replica, f"it could not take the current weights: {error}")

    async def _copy_missing(self, replica: Replica) -> None:
        missing = await answer(replica.call(ReplicaEngine.missing_weights))
        for names in self._batches(missing):
            if (tensors := await self._read(names)) is None:
                return
            if tensors:  # the donor may lack the draft or a tower too
                self._bases_differ |= self._is_merged
                async with self.shared(tensors) as shared:
                    await answer(replica.call(ReplicaEngine.write_weights, shared, self.version))

    async def _read(self, names: set[str]) -> list[StoredTensor] | None:
        for donor in self._members.complete:
            read = await self._members.each([donor], ReplicaEngine.read_weights, names)
            for arrays in read.require_success().values():
                return [array_tensor(*named, f"replica {donor.index}") for named in arrays.items()]
        return None

    def _batches(self, names: list[str]) -> Iterator[set[str]]:
        batch, size = set[str](), 0
        for name in dict.fromkeys(map(self.naming.parameter_of, names)):
            batch.add(name)
            if (size := size + total_bytes(self.naming.shapes[name])) >= _COPY_BYTES:
                yield batch
                batch, size = set(), 0
        if batch:
            yield batch

    def _is_whole(self, written: Written) -> bool:
        return self.naming.units(written.names) >= self.naming.units(self.naming.parameters())


def _is_adapter(weights: list[StoredTensor] | Path) -> bool:
    if not isinstance(weights, Path):
        return any(x.name.endswith(FACTORS) for x in weights)
    with suppress(CheckpointError, OSError):  # the replicas say what is wrong with it
        return weights.is_dir() and ModelFolder(weights).is_adapter()
    return False


def tensors_of(source: TensorSource) -> list[StoredTensor]:
    """With both of a tied pair, since a replica checks that they are equal."""
    return [*source.tensors.values(), *(copy for copy, _ in source.tied_pairs)]
