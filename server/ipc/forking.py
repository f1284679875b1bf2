"""How the front asks for a process to be forked: a worker from its model's forker, or a feeder from its worker."""

import json
import socket
from collections.abc import Sequence

# A request is padded to this size, so that two cannot be read as one.
REQUEST_BYTES = 8


def request_fork(control: socket.socket, gpu_id: int | None, descriptors: Sequence[int]) -> socket.socket:
    """Returns the socket of the report: a line with the new process's id, and later one with its exit status."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [json.dumps(gpu_id).encode().ljust(REQUEST_BYTES)], [theirs.fileno(), *descriptors])
    return ours
