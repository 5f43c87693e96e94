"""One device's part of a model, found without knowing its family."""

from contextlib import suppress
from typing import NamedTuple, TypeVar

from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.splitting import CannotSplitError, Split, Splitter
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of
from jaxllm.models.towers.tower import Tower

_Module = TypeVar("_Module", bound=nnx.Module)


class Shard(NamedTuple):
    """Every device's part has the same shapes."""

    model: CausalLM
    splits: dict[str, Split]  # by name; every device has the other parameters whole


def split_model(model: CausalLM, num_shards: int) -> Shard:
    if num_shards == 1:
        return Shard(model, {})
    try:
        return Shard(*_shard(model, Splitter(num_shards)))
    except CannotSplitError as error:
        sizes = ", ".join(map(str, workable_sizes(model)))
        raise InvalidArgumentError(
            f"tensor_parallel_size={num_shards} cannot work, since {error}. For this model it can "
            f"be {sizes}"
        ) from None


def split_tower(tower: Tower, num_shards: int) -> tuple[Tower, dict[str, Split]]:
    """Every device has the whole of a tower that does not divide."""
    if num_shards > 1:
        with suppress(CannotSplitError):
            return _shard(tower, Splitter(num_shards))
    return tower, {}


def workable_sizes(model: CausalLM) -> list[int]:
    _shard(model, whole := Splitter(1))
    limit, sizes = whole.common_divisor, []
    for size in (size for size in range(1, limit + 1) if limit % size == 0):
        with suppress(CannotSplitError):
            _shard(model, Splitter(size))
            sizes.append(size)
    return sizes


def _shard(model: _Module, splitter: Splitter) -> tuple[_Module, dict[str, Split]]:
    model = nnx.clone(model)
    layers = list(nnx.iter_modules(model))
    for _, layer in layers:
        if hasattr(layer, "shard"):
            layer.shard(splitter)
    paths = {id(layer): path for path, layer in layers}
    splits = splitter.splits.items()
    return model, {name_of((*paths[id_], name)): x for (id_, name), x in splits}
