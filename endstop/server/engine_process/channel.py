"""The messages between the two processes. Each direction has a socket of its own.

The gateway sends `(number, name, arguments)` to start a call, and `(number, None, ())` to cancel
one. Each message also lists the requests that have finished since the last message.
The engine sends a list of `(number, item)`, where an item is a result, an exception or an event.
A `Delta` with no logprobs is spelt out as `(number, choice, text, tokens, reasoning)`, since
pickle is several times as quick on built-in types.

Pickle is safe here: both ends are this program, on sockets that nothing else can reach.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

_LENGTH = struct.Struct("!Q")


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def wait_for_message(channel: socket.socket) -> Any:
    """Read one message and no more. Raises `EOFError` if the other process has ended."""

    def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := channel.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    return pickle.loads(read(length))


class MessageReader(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None], on_end: Callable[[], None]) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._buffer = bytearray()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end()
