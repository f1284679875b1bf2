"""How the front asks for a process to be forked. Every process that forks others has a control socket for this."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, msgpack

_LENGTH_BYTES = 4
_MAX_DESCRIPTORS = 8


class ForkRequest(Struct, kw_only=True):
    folder: bytes = b""
    """Asks a fork server for the forker of the model in this folder. With none, it asks for another fork server."""
    preloads: bool = False
    """Whether the fork server first imports what that model needs."""
    environment: dict[str, str] = {}
    """The variables that the forker adds to its environment."""
    gpu_id: int | None = None
    leaves_template: bool = False
    """Whether the worker leaves a template once it has loaded. The last descriptor is then the template's control."""


def request_fork(control: socket.socket, request: ForkRequest, descriptors: Sequence[int]) -> socket.socket:
    """Returns the socket of the report: a line with the new process's id, and later one with its exit status."""
    body = msgpack.encode(request)
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [len(body).to_bytes(_LENGTH_BYTES), body], [theirs.fileno(), *descriptors])
    return ours


def receive_request(control: socket.socket) -> tuple[ForkRequest, list[int]] | None:
    """The first descriptor is the report's. Returns None once the front has closed the socket."""
    with suppress(ConnectionError):
        length, descriptors, _, _ = socket.recv_fds(control, _LENGTH_BYTES, _MAX_DESCRIPTORS)
        if length:
            body = control.recv(int.from_bytes(length), socket.MSG_WAITALL)
            return msgpack.decode(body, type=ForkRequest), descriptors
    return None


def announce(control: socket.socket) -> None:
    """Tells the front this process's id, and that it takes requests."""
    with suppress(ConnectionError):
        control.sendall(b"%d\n" % os.getpid())
