"""The devices that share a model, and arrays of which each has a part."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxllm.runtime.jax_settings import default_jax_settings

AXIS = "model"  # of the mesh
# Otherwise XLA times its choices of kernel, on copies of their arguments.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}
# Every compilation and every run then adds in the same order.
REPEATABLE = UNTUNED | {"xla_gpu_exclude_nondeterministic_ops": True}

_Function = Callable[..., Any]


class Input(NamedTuple):
    shapes: Any  # of one device's part
    is_sharded: bool = False  # each device has its own part; otherwise all have the same
    is_donated: bool = False
    is_taken: tuple[bool, ...] = ()  # for each entry of a list, if `shapes` has only some

    def only(self, is_taken: Iterable[bool]) -> "Input":
        """Of a list's entries. Each array of a launch costs the host time."""
        flags = tuple(is_taken)
        return self._replace(shapes=list(compress(self.shapes, flags)), is_taken=flags)

    def select(self, values: Any) -> Any:
        return list(compress(values, self.is_taken)) if self.is_taken else values

    def expand(self, selected: Any) -> Any:
        """What the program's function gets: the whole list, with None for each other entry."""
        if not self.is_taken:
            return selected
        entries = iter(selected)
        return [next(entries) if flag else None for flag in self.is_taken]


class Program(NamedTuple):
    """A computation as one device sees it. `function` takes the inputs as keywords.

    JAX pairs donated inputs with outputs of their shape in order, so list both in the same order.
    """

    function: _Function
    inputs: Mapping[str, Input]
    sharded_outputs: Any = False  # for all of the result, or for each of its fields


class Devices:
    """A *sharded* array is the devices' parts, end to end along the first axis.

    That is so whichever way the tensors in it were split, since only `shard_map` looks inside.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.count, self.mesh = len(devices), Mesh(np.array(devices), (AXIS,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.sharded = NamedSharding(self.mesh, PartitionSpec(AXIS))
        self.local = self.mesh.local_devices
        # This process's, by the number of their shard.
        self.targets: dict[int, Sharding | None] = {
            devices.index(device): make_single_device_sharding(device) for device in self.local
        }
        self._programs: dict[Hashable, _Function] = {}

    def program(self, make: Callable[..., _Function], *key: Hashable) -> _Function:
        """`make(*key)`, made once and kept for as long as the engine has these devices."""
        if (make, key) not in self._programs:
            return self._programs.setdefault((make, key), make(*key))
        return self._programs[make, key]

    def forget_programs(self) -> None:
        self._programs.clear()

    def __str__(self) -> str:
        kind = self.local[0].device_kind
        return kind if self.count == 1 else f"{self.count} x {kind}"

    def lower(self, program: Program, name: str, platform: str | None = None) -> jax.stages.Lowered:
        """Lowers a program to run on every device. The name shows in profiles."""

        def by_position(*values: Any) -> Any:  # JAX dispatches these sooner than keywords
            pairs = zip(program.inputs.items(), values, strict=True)
            return program.function(**{name: own.expand(x) for (name, own), x in pairs})

        function, arguments, results = self._spread(by_position, program)
        function.__name__ = name
        donated = tuple(index for index, x in enumerate(program.inputs.values()) if x.is_donated)
        # An argument may be there only to be donated, and must then not be pruned.
        jitted = jax.jit(
            function, donate_argnums=donated, keep_unused=bool(donated), out_shardings=results
        )
        with default_jax_settings():
            return jitted.trace(*arguments).lower(
                lowering_platforms=(platform,) if platform else None
            )

    @property
    def compiler_options(self) -> dict[str, Any]:
        """Each process tunes alone, or it would wait for ever for one that need not compile."""
        is_shared = len(self.local) < self.count and self.local[0].platform == "gpu"
        return {"xla_gpu_shard_autotuning": False} if is_shared else {}

    def whole_of(self, part: Any) -> jax.ShapeDtypeStruct:
        """The shape of the sharded array that has such parts. A scalar is replicated."""
        if not part.shape:
            return jax.ShapeDtypeStruct((), part.dtype, sharding=self.replicated)
        shape = (self.count * part.shape[0], *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=self.sharded)

    def stack(self, parts: list[jax.Array]) -> jax.Array:
        """Makes a sharded array of this process's parts. Neither this nor `unstack` copies."""
        whole = self.whole_of(parts[0])
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts)

    def unstack(self, array: jax.Array) -> list[jax.Array]:
        return [array.addressable_data(index) for index in range(len(self.local))]

    def _spread(self, function: _Function, program: Program) -> tuple[_Function, Any, Any]:
        """The function and its arguments for the whole mesh, and the shardings of its results."""

        def replicated(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated)

        arguments = tuple(
            jax.tree.map(self.whole_of if x.is_sharded else replicated, x.shapes)
            for x in program.inputs.values()
        )
        results = jax.tree.map(
            lambda x: self.sharded if x else self.replicated, program.sharded_outputs
        )
        on_each = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=jax.tree.map(lambda x: x.sharding.spec, arguments),
            out_specs=jax.tree.map(lambda x: x.spec, results),
            check_vma=False,  # kernels do not say what their results vary over
        )
        return on_each, arguments, results


class DefaultDevice(Devices):
    """Leaves arrays uncommitted, so that they can join a computation on any devices."""

    def __init__(self) -> None:
        super().__init__(jax.local_devices()[:1])
        self.targets = {0: None}

    def stack(self, parts: list[jax.Array]) -> jax.Array:
        return parts[0]

    def unstack(self, array: jax.Array) -> list[jax.Array]:
        return [array]

    def _spread(self, function: _Function, program: Program) -> tuple[_Function, Any, Any]:
        return function, [x.shapes for x in program.inputs.values()], None


def total_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
