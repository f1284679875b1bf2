"""How the front has a process forked: a worker from its model's forker, or a feeder from its loaded worker."""

import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

# An order is padded to this size, so that two cannot be read as one.
_ORDER_BYTES = 8
_MAX_DESCRIPTORS = 4


@dataclass(frozen=True)
class Shape:
    """What a model's workers are told when their forker starts."""

    folder: str
    gpu_ids: list[int | None]
    window: int
    window_bytes: int
    delay_ms: int
    feeders: int


def order_fork(control: socket.socket, index: int, descriptors: Sequence[int]) -> socket.socket:
    """Returns the socket of the report: a line with the new process's id, and later one with its exit status."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [str(index).encode().ljust(_ORDER_BYTES)], [theirs.fileno(), *descriptors])
    return ours


def fork_on_demand(control: socket.socket) -> tuple[int, list[int]] | None:
    """Returns in each new process, with its number and descriptors; and here, with None, once the front has gone."""
    reports: dict[int, int] = {}

    def report_exits(*_: object) -> None:
        for pid in list(reports):
            with suppress(OSError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with open(reports.pop(pid), "w") as report:
                        print(os.waitstatus_to_exitcode(status), file=report)

    signal.signal(signal.SIGCHLD, report_exits)
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, _ORDER_BYTES, _MAX_DESCRIPTORS)
        if not order:
            return None
        report, *passed = descriptors
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            control.close()
            for descriptor in (report, *reports.values()):
                os.close(descriptor)
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
            return int(order), passed
        for descriptor in passed:
            os.close(descriptor)
        with suppress(OSError):
            os.write(report, b"%d\n" % pid)
        reports[pid] = report
        report_exits()  # it may have ended before it was listed
