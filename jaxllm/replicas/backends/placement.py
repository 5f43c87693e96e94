"""Shares out one machine's devices among its replicas."""

from collections.abc import Sequence
from typing import TypeVar

from jaxllm._reporting import logger
from jaxllm.engine.options import EngineOptions
from jaxllm.errors import InvalidArgumentError

_Device = TypeVar("_Device")


def share_out(
    devices: Sequence[_Device], size: int, options: EngineOptions, owner: str, advice: str
) -> list[list[_Device]]:
    """`size` devices for each replica. They share only if `gpu_memory_utilization` leaves room."""
    count = options.data_parallel_size
    if count * size <= len(devices):
        return [list(devices[index * size : (index + 1) * size]) for index in range(count)]
    if size == 1 and devices:
        num_sharing = -(-count // len(devices))
        if num_sharing * (options.gpu_memory_utilization or 1) <= 1:
            logger.warning("up to %d replicas share a device, so each is slower", num_sharing)
            return [[devices[index % len(devices)]] for index in range(count)]
    raise InvalidArgumentError(
        f"data_parallel_size={count} with tensor_parallel_size={size} needs {count * size} "
        f"devices of {owner}, which has {len(devices)}. {advice}"
    )
