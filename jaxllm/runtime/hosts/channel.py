"""Messages over a socket: JSON, followed by the bytes of the NumPy arrays in it."""

import json
import select
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<I")
_MAX_JSON_BYTES = 2**27
_ARRAY = "__array__"


class Channel:
    """Any thread may send, and one receives. Tuples arrive as lists."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._sending = connection, threading.Lock()

    def send(self, message: Any) -> None:
        arrays: list[np.ndarray] = []

        def describe(array: np.ndarray | np.generic) -> dict[str, Any]:
            arrays.append(np.asarray(array, order="C"))
            return {_ARRAY: [array.shape, array.dtype.name]}

        text = json.dumps(message, default=describe).encode()
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(text)) + text)
            for array in arrays:
                self._socket.sendall(_bytes_of(array))

    def receive(self, silence_s: float | None) -> Any:
        """Raises `OSError` when the peer has gone, is silent for that long, or talks nonsense."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)

        def read(shape: Any, dtype: str) -> np.ndarray:
            array = np.empty(shape, dtype)
            rest = _bytes_of(array)
            while rest:
                if not readable.poll(silence_s and min(silence_s * 1000, 2**31 - 1)):
                    raise TimeoutError(f"it has been silent for {silence_s:g} s")
                if not (count := self._socket.recv_into(rest)):
                    raise ConnectionError("its connection has closed")
                rest = rest[count:]
            return array

        [length] = _LENGTH.unpack(read(_LENGTH.size, "u1").tobytes())
        try:
            if length > _MAX_JSON_BYTES:
                raise ValueError(length)
            text = read(length, "u1").tobytes()
            return json.loads(text, object_hook=lambda x: read(*x[_ARRAY]) if _ARRAY in x else x)
        except (ValueError, TypeError, RecursionError, MemoryError):
            raise ConnectionError("it does not speak jaxllm's protocol") from None

    def close(self) -> None:
        """Also ends a `send` or `receive` that another thread is in."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
