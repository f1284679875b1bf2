"""The parent of one model's workers. It has the model's folder and environment, and runs none of the user's code."""

import logging
import os
import socket
import sys
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NoReturn

from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.forking import announce
from v2serve.server.ipc.messages import NotLoaded

from .forking import fork_on_demand
from .interpreter import exit_quickly, no_full_collections


def be_forker(control: socket.socket, folder: Path) -> NoReturn:
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    announce(control)
    request, (front, *others) = fork_on_demand(control)
    channel = Channel(socket.socket(fileno=front))
    try:
        # These import torch, which may fail, and which the fork server has done only on Linux.
        from .main import Worker
        from .template import Template

        template = Template(socket.socket(fileno=others.pop()), folder) if request.leaves_template else None
        with no_full_collections(), template.loading() if template else nullcontext():
            worker = Worker(folder, request.gpu_id)
        forked = template.leave(worker, others) if template else None
    except Exception as error:
        traceback.print_exc()  # first, as the front ends a worker that has failed
        channel.send([NotLoaded(str(error))])
        exit_quickly(1)
    if forked:
        front, *others = forked
        channel = Channel(socket.socket(fileno=front))
    try:
        with suppress(EOFError, ConnectionError):
            worker.serve(channel, *others)
    except BaseException:
        # The default report would not escape the error's text.
        logging.getLogger("v2serve").exception("a worker failed")
        os._exit(1)  # a handler's thread must not keep the process alive
    exit_quickly(0)
