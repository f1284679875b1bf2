"""`pack`'s check of a staged archive, in a process of its own that sees nothing of where the files came from."""

import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from v2serve.archives.context import make_context
from v2serve.common.archive_info import INFO_FILE, READY_MADE, ArchiveInfo
from v2serve.common.settings import closest
from v2serve.envelopes.labels import check_labels
from v2serve.envelopes.signature import Signature
from v2serve.handlers import Handler
from v2serve.handlers.blame import failed_hook
from v2serve.handlers.check_record import CheckRecord
from v2serve.handlers.entry import CODE_FAULTS, Entry, explain, find_handler, is_checkable, is_native, unbatched_message
from v2serve.handlers.in_process import check_batching

from .pack import LOADED_SUFFIX

_MOST_SECONDS = 120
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
    if "forward" not in own and not own >= {"join", "step", "leave"}:
        raise ValueError(f"{handler.__name__} must define forward(self, batch), or else join, step and leave")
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
            entry, context = Entry(), make_context(model_dir, gpu_id=0 if torch.cuda.is_available() else None)
            entry.is_on_trial = True
            record = CheckRecord(model_dir, context.model_yaml_config.get("handler"))
            entry(None, context)
            if entry.handler and (info.handler == "module" or info.handler not in READY_MADE):
                check_labels(model_dir, entry.handler.outputs, entry.handler.batched)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent == model_dir]
        message = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: " if frames else ""
        message += explain(error).replace(f"{folder}/", "")
        if failed_hook(error) and frames and not isinstance(error, CODE_FAULTS):
            message += "\nTraceback (most recent call last):\n" + "".join(_from_the_hook_on(error, frames[0]))
            message = message.replace(f"{folder}/", "").rstrip()
        elif loading and frames and not isinstance(error, CODE_FAULTS):
            message += "\n(If it can load only where it is served, add --no-load.)"
        Path(report).write_text(message, encoding="utf-8", errors="backslashreplace")
        sys.exit(1)
    # The other ready-made kinds check their models as they load.
    if loading and entry.handler and (info.handler == "module" or info.handler not in READY_MADE):
        _check_batching(entry.handler, context, record, Path(report).with_suffix(LOADED_SUFFIX))


def _from_the_hook_on(error: BaseException, first: traceback.FrameSummary) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    return [*traceback.format_list(frames[frames.index(first) :]), *traceback.format_exception_only(error)]


def _check_batching(handler: Handler, context: Any, record: CheckRecord, marker: Path) -> None:
    """Made-up requests may hang or kill a sound handler, so from the marker on, nothing refuses the archive."""
    if not is_checkable(handler):
        return
    marker.touch()
    signal.alarm(_MOST_SECONDS)
    findings = check_batching(handler, context)
    record.store(findings)
    for finding in findings:
        message = f"the model {unbatched_message(finding.message)}" if finding.is_failure else finding.message
        print(f"warning: {message}.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
