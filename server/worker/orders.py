"""How the front has a process forked: a worker from its model's forker, or a feeder from its loaded worker."""

import json
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from . import offspring
from .channel import readable

# An order is padded to this size, so that two cannot be read as one.
_ORDER_BYTES = 8
_MAX_DESCRIPTORS = 4


@dataclass(frozen=True)
class Shape:
    """What a model's workers are told when their forker starts."""

    folder: str
    on_cpu: bool
    window: int
    window_bytes: int
    delay_ms: int
    feeders: int
    metrics_config: str | None


def order_fork(control: socket.socket, gpu_id: int | None, descriptors: Sequence[int]) -> socket.socket:
    """Returns the socket of the report: a line with the new process's id, and later one with its exit status."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [json.dumps(gpu_id).encode().ljust(_ORDER_BYTES)], [theirs.fileno(), *descriptors])
    return ours


def fork_on_demand(control: socket.socket) -> tuple[int | None, list[int]] | None:
    """Returns in each new process, with its GPU and descriptors; and here, with None, once the front has gone."""
    reports: dict[int, int] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    offspring.adopt_orphans()
    while True:
        ready = readable([], None, control, woken)
        if woken.fileno() in ready:
            woken.recv(4096)
            _report_exits(reports)
        if control.fileno() not in ready:
            continue
        order, descriptors, _, _ = socket.recv_fds(control, _ORDER_BYTES, _MAX_DESCRIPTORS)
        if not order:
            offspring.end_all_but(())
            return None
        report, *passed = descriptors
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            offspring.found_family()
            for own in (control, woken, waker):
                own.close()
            for descriptor in (report, *reports.values()):
                os.close(descriptor)
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
            return json.loads(order), passed
        for descriptor in passed:
            os.close(descriptor)
        with suppress(OSError):
            os.write(report, b"%d\n" % pid)
        reports[pid] = report


def _report_exits(reports: dict[int, int]) -> None:
    ended = {}
    with suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] in reports:
                ended[reports.pop(reaped[0])] = os.waitstatus_to_exitcode(reaped[1])
    if ended:
        offspring.end_all_but(reports)
    for descriptor, status in ended.items():
        with suppress(OSError), open(descriptor, "w") as report:
            print(status, file=report)
