"""Runs the check of batching once for a model: `pack` stores the outcome in the archive, and workers share theirs."""

import faulthandler
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from v2serve.common.archive_info import BATCH_CHECK_FILE
from v2serve.common.check_marker import marker_for

from .batch_check import Finding

logger = logging.getLogger("v2serve")

Check = Callable[[float], list[Finding]]
"""Runs the check. It is given the seconds after which to add no more requests."""

SECONDS_AT_LOAD = 1
MAX_CHECK_SECONDS = 60
_DIED = "answers alone and in a batch were not compared, as a made-up request hung or ended the handler's process"


def store_outcome(model_dir: Path, model_fingerprint: str, findings: list[Finding]) -> None:
    record = {"fingerprint": model_fingerprint, "failure": failure_in(findings)}
    (model_dir / BATCH_CHECK_FILE).write_text(json.dumps(record), encoding="utf-8")


def stored_failure(model_dir: Path, yaml: Mapping[str, Any] | None) -> str | None:
    """Empty if the model passed. None if `pack` did not check it, or it has been edited since."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((model_dir / BATCH_CHECK_FILE).read_bytes())
        if record["fingerprint"] == fingerprint(model_dir, yaml):
            return str(record["failure"])
    return None


def check_in_one_worker(model_dir: Path, check: Check) -> str:
    """Returns the failure, if any. The first worker runs the check, and the others read its outcome.

    Made-up requests may hang or kill a sound handler. The marker then has no outcome, and the next worker goes on.
    """
    try:
        marker = marker_for(model_dir).open("a+", encoding="utf-8")
    except OSError:  # TorchServe may serve from a read-only folder
        return failure_in(check(SECONDS_AT_LOAD))
    with marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        lines = marker.read().splitlines()
        if len(lines) == 1:
            logger.warning("%s: bound its inputs' values in their Specs, or give it an `example`", _DIED)
            return ""
        if lines:
            return str(json.loads(lines[1]))
        print(os.getpid(), file=marker, flush=True)
        faulthandler.dump_traceback_later(MAX_CHECK_SECONDS, exit=True, file=2)
        try:
            failure = failure_in(check(SECONDS_AT_LOAD))
        finally:
            faulthandler.cancel_dump_traceback_later()
        print(json.dumps(failure), file=marker)
        return failure


def unbatched_message(failure: str) -> str:
    cure = "To batch it all the same, put `batching: {check: false}` in its YAML"
    return f"gets a forward for each request, as {failure}. {cure}"


def failure_in(findings: list[Finding]) -> str:
    return next((finding.message for finding in findings if finding.is_failure), "")


def fingerprint(model_dir: Path, yaml: Mapping[str, Any] | None) -> str:
    """Covers the code, the settings and the other files' sizes. Take it before `load`, which may write files."""
    digest = hashlib.sha256(repr((yaml or {}).get("handler")).encode())
    for path in sorted(model_dir.rglob("*")):
        name = path.relative_to(model_dir)
        is_ours = name.parts[0].startswith(("v2serve", "MAR-INF")) or "__pycache__" in name.parts
        if path.is_file() and not is_ours:
            digest.update(os.fsencode(name))
            digest.update(path.read_bytes() if path.suffix == ".py" else b"%d" % path.stat().st_size)
    return digest.hexdigest()
