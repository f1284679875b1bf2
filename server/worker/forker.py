"""The process that a model's workers are forked from. They share what it has imported, and restart in a moment.

It runs none of the user's code and loads no weights, so it holds no thread, connection or CUDA context to be copied.
"""

import gc
import importlib
import logging
import os
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.server.ipc.channel import Channel
from v2serve.server.ipc.messages import NotLoaded
from v2serve.server.logs import configure_logging, log_what_is_printed

from .fork_server import fork_on_demand

_WORKER_MODULE = "v2serve.server.worker.main"


def main(control_descriptor: str, model_dir: str) -> None:
    configure_logging()
    log_what_is_printed()
    folder = Path(model_dir)
    sys.path.insert(0, model_dir)
    if sys.platform == "linux":  # elsewhere, a fork after these imports is not safe
        with suppress(Exception):  # each worker will meet the same error, and report it
            importlib.import_module(_WORKER_MODULE)
            importlib.import_module(ENTRY_MODULE).handle.preload(folder)
    gc.freeze()  # a collection would write to every object, and so copy the shared pages
    forked = fork_on_demand(socket.socket(fileno=int(control_descriptor)))
    if forked:
        gpu_id, (front, *others) = forked
        channel = Channel(socket.socket(fileno=front))
        try:
            worker = importlib.import_module(_WORKER_MODULE).Worker(folder, gpu_id)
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


if __name__ == "__main__":
    main(*sys.argv[1:])
