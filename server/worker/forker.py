"""The process that a model's workers are forked from. They share what it has imported, and restart in a moment.

It runs none of the user's code and loads no weights, so it holds no thread, connection or CUDA context to be copied.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.server.process import configure_logging

from . import worker
from .frames import ORDER_BYTES


def main(control_descriptor: str, folder: str, window: str, devices: str) -> None:
    configure_logging()
    gpu_ids = json.loads(devices)
    sys.path.insert(0, folder)
    if sys.platform == "linux":  # elsewhere, a fork after these imports is not safe
        with suppress(Exception):  # each worker will meet the same error, and report it
            importlib.import_module(ENTRY_MODULE).handle.preload(Path(folder), on_cpu=None in gpu_ids)
    gc.freeze()  # a collection would write to every object, and so copy the shared pages
    if order := _fork_on_demand(socket.socket(fileno=int(control_descriptor))):
        index, (descriptor, *shared) = order
        connection = socket.socket(fileno=descriptor)
        worker.serve(connection, shared[0] if shared else None, Path(folder), int(window), gpu_ids, index)


def _fork_on_demand(control: socket.socket) -> tuple[int, list[int]] | None:
    """Returns in each new worker, with its number and its descriptors; and here, with None, once the front has gone.

    An order's first descriptor is for the report: a line with the worker's id, and later one with its exit status.
    """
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
        order, descriptors, _, _ = socket.recv_fds(control, ORDER_BYTES, 3)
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


if __name__ == "__main__":
    main(*sys.argv[1:])
