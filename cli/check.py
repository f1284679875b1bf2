"""`pack`'s check of a staged archive, in a process of its own that sees nothing of where the files came from."""

import sys
import traceback
from pathlib import Path

import torch

from v2serve.archives.context import make_context
from v2serve.common.archive_info import INFO_FILE, ArchiveInfo
from v2serve.common.settings import closest
from v2serve.envelopes.signature import Signature
from v2serve.handlers import Handler
from v2serve.handlers.entry import CODE_FAULTS, Entry, explain, find_handler, is_native

_HOOKS_AND_SETTINGS = [
    name for name in vars(Handler) if not name.startswith("_") and name not in ("handle", "initialize")
]


def _check_class(handler: type[Handler]) -> None:
    own = {name for base in handler.__mro__ if base not in (Handler, object) for name in vars(base)}
    unset = [name for name in _HOOKS_AND_SETTINGS if name not in own]
    for name in sorted(own - set(_HOOKS_AND_SETTINGS)):
        meant = None if name.startswith("_") else closest(name, unset, cutoff=0.83)
        if meant and callable(getattr(handler, name)) == callable(getattr(Handler, meant)):
            raise ValueError(f"{handler.__name__} defines {name!r}, which nothing reads; did you mean {meant!r}?")
    if "forward" not in own:
        raise ValueError(f"{handler.__name__} must define forward(self, batch)")
    if "load" not in own:  # else `load` may complete them
        Signature(handler.inputs, handler.outputs, handler.params, handler.batched)


def main(folder: str, depth: str, report: str) -> None:
    model_dir = Path(folder)
    loading = False
    try:
        info = ArchiveInfo.parse((model_dir / INFO_FILE).read_text(encoding="utf-8"))
        handler = find_handler(info.handler, model_dir)
        if is_native(handler):
            _check_class(handler)
        if loading := depth == "load":
            Entry()(None, make_context(model_dir, gpu_id=0 if torch.cuda.is_available() else None))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent == model_dir]
        message = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: " if frames else ""
        message += explain(error).replace(f"{folder}/", "")
        if loading and frames and not isinstance(error, CODE_FAULTS):
            message += "\n(If it can load only where it is served, add --no-load.)"
        Path(report).write_text(message, encoding="utf-8", errors="backslashreplace")
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
