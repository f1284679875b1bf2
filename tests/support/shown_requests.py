"""Loads each folder as `v2serve serve` does, and sends it the request that would be printed.

This is a script because a worker changes its whole process. One run takes all the folders, to share the imports.
"""

import json
import sys
from pathlib import Path

from support.torchserve_worker import run_batch
from v2serve.archives.context import make_context
from v2serve.archives.in_place import open_in_place
from v2serve.archives.sources import Staging
from v2serve.archives.writer import Recipe
from v2serve.common.worker_config import WorkerConfig
from v2serve.handlers.entry import Entry


def try_out(path, scratch):
    model = open_in_place(Recipe(name="m", model=path), Staging(scratch, links=True))
    model.tell_worker(WorkerConfig(example_file=str(scratch / "request.json")))
    entry, context = Entry(), make_context(scratch)
    entry(None, context)
    shown = entry.model.info.example
    (answer,) = run_batch(entry, [Path(shown[1:]).read_bytes() if shown[0] == "@" else shown.encode()], None, context)
    return model.info.handler, next(iter(answer.outputs))


if __name__ == "__main__":
    top, *paths = sys.argv[1:]
    print(json.dumps([try_out(path, Path(top, str(number))) for number, path in enumerate(paths)]))
