"""Forks a process whenever the front asks for one, and reports its id and its exit."""

import json
import os
import signal
import socket
from contextlib import suppress

from v2serve.server.ipc.channel import readable
from v2serve.server.ipc.forking import REQUEST_BYTES

from . import descendants

_MAX_DESCRIPTORS = 5


def fork_on_demand(control: socket.socket) -> tuple[int | None, list[int]] | None:
    """Returns its GPU and descriptors in each new process. In this process it returns None once the front has gone."""
    reports: dict[int, int] = {}
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    descendants.adopt_orphans()
    while True:
        ready = readable([], None, control, woken)
        if woken.fileno() in ready:
            woken.recv(4096)
            _report_exits(reports)
        if control.fileno() not in ready:
            continue
        request, descriptors, _, _ = socket.recv_fds(control, REQUEST_BYTES, _MAX_DESCRIPTORS)
        if not request:
            descendants.end_all_but(())
            return None
        report, *passed = descriptors
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            descendants.mark_descendants()
            for connection in (control, woken, waker):
                connection.close()
            for descriptor in (report, *reports.values()):
                os.close(descriptor)
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
            return json.loads(request), passed
        for descriptor in passed:
            os.close(descriptor)
        with suppress(OSError):
            os.write(report, b"%d\n" % pid)
        reports[pid] = report


def _report_exits(reports: dict[int, int]) -> None:
    ended = {}
    with suppress(ChildProcessError):
        for pid, wait_status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            if pid in reports:
                ended[reports.pop(pid)] = os.waitstatus_to_exitcode(wait_status)
    if ended:
        descendants.end_all_but(reports)
    for descriptor, status in ended.items():
        with suppress(OSError), open(descriptor, "w") as report:
            print(status, file=report)
