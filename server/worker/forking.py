"""Forks a process whenever the front asks for one, and reports its id and its exit."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from v2serve.server.ipc.channel import readable
from v2serve.server.ipc.forking import ForkRequest, receive_request

from . import descendants


def fork_on_demand(
    control: socket.socket, supervises: bool = True, prepare: Callable[[ForkRequest], None] | None = None
) -> tuple[ForkRequest, list[int]]:
    """Returns only in each new process, with its request and descriptors. This one exits when the front hangs up.

    If it `supervises`, its children die with it, and it ends whatever they leave running. `prepare` precedes each fork.
    """
    reports: dict[int, int] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    on_child_exit = signal.signal(signal.SIGCHLD, lambda *_: None)
    if supervises:
        descendants.adopt_orphans()
    while True:
        ready = readable([], None, control, woken)
        if woken.fileno() in ready:
            woken.recv(4096)
            _report_exits(reports, supervises)
        if control.fileno() not in ready:
            continue
        received = receive_request(control)
        if not received:
            if supervises:
                descendants.end_all_but(())
            _reap()
            os._exit(0)
        request, (report, *passed) = received
        if prepare:
            prepare(request)
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
            os.setpgid(0, 0)
            if supervises:
                descendants.mark_descendants()
            for connection in (control, woken, waker):
                connection.close()
            for descriptor in (report, *reports.values()):
                os.close(descriptor)
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
            return request, passed
        for descriptor in passed:
            os.close(descriptor)
        with suppress(OSError):
            os.write(report, b"%d\n" % pid)
        reports[pid] = report


def _report_exits(reports: dict[int, int], supervises: bool) -> None:
    ended = {reports.pop(pid): status for pid, status in _reap().items() if pid in reports}
    if ended and supervises:
        descendants.end_all_but([*reports, os.getpid()])  # a model's template is in its forker's process group
    for descriptor, status in ended.items():
        with suppress(OSError), open(descriptor, "w") as report:
            print(status, file=report)


def _reap() -> dict[int, int]:
    """Returns the exit status of each child that has ended."""
    statuses = {}
    with suppress(ChildProcessError):
        for pid, wait_status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            statuses[pid] = os.waitstatus_to_exitcode(wait_status)
    return statuses
