"""The parent of one model's workers. It has the model's folder and environment, and runs none of the user's code."""

import importlib
import logging
import os
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.forking import announce
from v2serve.server.ipc.messages import NotLoaded

from .forking import fork_on_demand

WORKER_MODULE = "v2serve.server.worker.main"


def be_forker(control: socket.socket, folder: Path) -> None:
    """Returns only in a worker, once that has finished."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    announce(control)
    request, (front, *others) = fork_on_demand(control)
    channel = Channel(socket.socket(fileno=front))
    try:
        worker = importlib.import_module(WORKER_MODULE).Worker(folder, request.gpu_id)
    except Exception as error:
        traceback.print_exc()  # first, as the front ends a worker that has failed
        channel.send([NotLoaded(str(error))])
        raise SystemExit(1) from None
    try:
        with suppress(EOFError, ConnectionError):
            worker.serve(channel, *others)
    except BaseException:
        # The default report would not escape the error's text.
        logging.getLogger("v2serve").exception("a worker failed")
        os._exit(1)  # a handler's thread must not keep the process alive
