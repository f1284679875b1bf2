"""`pack`'s check of a staged archive, in a process of its own that sees nothing of where the files came from."""

import os
import signal
import sys
import traceback
from pathlib import Path

import torch

from v2serve.archives.context import make_context
from v2serve.common.archive_info import READY_MADE, ArchiveInfo
from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes.isolation import in_this_process
from v2serve.envelopes.labels import check_labels
from v2serve.handlers import Pipeline
from v2serve.handlers.loading.batch_check import Finding
from v2serve.handlers.loading.check_record import Check, fingerprint, store_outcome, unbatched_message
from v2serve.handlers.loading.class_check import check_class
from v2serve.handlers.loading.finding import explain, find_handler, is_native
from v2serve.handlers.loading.model import load_model
from v2serve.handlers.loading.pipelines import not_run_note
from v2serve.handlers.loading.warm_up import CODE_FAULTS, WARM_UP_NOTE
from v2serve.server.worker.interpreter import exit_quickly

from .pack import LOADED_SUFFIX

_MOST_SECONDS = 120


def main() -> None:
    folder, depth, report = sys.argv[1:]
    model_dir = Path(folder)
    sys.path.insert(0, folder)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    is_loading = False
    checks: list[Check] = []

    def check_later(check: Check) -> str:
        checks.append(check)
        return ""

    try:
        archive = ArchiveInfo.read(model_dir)
        found = find_handler(archive.handler, model_dir)
        if is_native(found):
            check_class(found)
        if depth == "load":
            is_loading = True
            context = make_context(model_dir, gpu_id=0 if torch.cuda.is_available() else None)
            model_fingerprint = fingerprint(model_dir, context.model_yaml_config)
            config = WorkerConfig(batch_size=sys.maxsize, keeps_sessions=True)
            handler = in_this_process(load_model, found, archive, config, context, check_later, True).handler
            if handler and (archive.handler == "module" or archive.handler not in READY_MADE):
                check_labels(model_dir, handler.outputs, handler.batched)
            if isinstance(handler, Pipeline):
                print(not_run_note(handler), file=sys.stderr)
    except (Exception, SystemExit) as error:
        message = _refusal(error, model_dir, is_loading).replace(f"{folder}/", "")
        Path(report).write_text(message, encoding="utf-8", errors="backslashreplace")
        exit_quickly(1)
    for check in checks:
        store_outcome(model_dir, model_fingerprint, _check_batching(check, Path(report).with_suffix(LOADED_SUFFIX)))
    exit_quickly(0)


def _refusal(error: BaseException, model_dir: Path, is_loading: bool) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == model_dir]
    if not frames:
        return explain(error)
    message = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: {explain(error)}"
    if WARM_UP_NOTE in getattr(error, "__notes__", ()):
        return f"{message}\nTraceback (most recent call last):\n{''.join(_from_the_hook_on(error, frames[0]))}".rstrip()
    if is_loading and not isinstance(error, CODE_FAULTS):
        return f"{message}\n(If it can load only where it is served, add --no-load.)"
    return message


def _from_the_hook_on(error: BaseException, first: traceback.FrameSummary) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    return [*traceback.format_list(frames[frames.index(first) :]), traceback.format_exception_only(error)[0]]


def _check_batching(check: Check, marker: Path) -> list[Finding]:
    """Made-up requests may hang or kill a sound handler, so from the marker on, nothing refuses the archive."""
    marker.touch()
    signal.alarm(_MOST_SECONDS)
    findings = check(_MOST_SECONDS / 10)
    for finding in findings:
        message = f"the model {unbatched_message(finding.message)}" if finding.is_failure else finding.message
        print(f"warning: {message}.", file=sys.stderr)
    return findings
