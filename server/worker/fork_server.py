"""The process that has imported torch, for all the models that have the same packages. It forks each one's forker.

It runs none of the user's code and loads no weights, so it holds no thread, connection or CUDA context to be copied.
Other large imports are made in a second fork server below it, so that a user's handler never finds them made.
"""

import gc
import importlib
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from v2serve.server.ipc.forking import ForkRequest, announce
from v2serve.server.logs import configure_logging, log_what_is_printed

from .forker import be_forker
from .forking import fork_on_demand

_PRELOAD_MODULE = "v2serve.server.worker.preload"


def main(control_descriptor: str) -> None:
    configure_logging()
    log_what_is_printed()
    gc.disable()  # the imports make many objects and little garbage
    if sys.platform == "linux":  # elsewhere, a fork after these imports is not safe
        with suppress(Exception):  # each worker will meet the same error, and report it
            importlib.import_module(_PRELOAD_MODULE).set_up_for_forks()
    gc.freeze()  # a collection would write to every object, and so copy the shared pages
    control, request = socket.socket(fileno=int(control_descriptor)), ForkRequest()
    while not request.folder:
        announce(control)
        request, (descriptor,) = fork_on_demand(control, supervises=False, prepare=_preload)
        control = socket.socket(fileno=descriptor)
    gc.enable()
    os.environ.update(request.environment)
    be_forker(control, Path(os.fsdecode(request.folder)))


def _preload(request: ForkRequest) -> None:
    if request.preloads:
        with suppress(Exception):
            importlib.import_module(_PRELOAD_MODULE).preload(Path(os.fsdecode(request.folder)))
        gc.freeze()


if __name__ == "__main__":
    main(*sys.argv[1:])
