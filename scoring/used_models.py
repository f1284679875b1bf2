"""Links a pipeline's models into its private folder, so that they are part of its fingerprint, and go where it goes.

Only the pipeline's code knows which they are, so a child process loads it and makes the links.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from v2serve.archives.context import new_context
from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import UnpackedModel, is_model, open_folder
from v2serve.common.archive_info import READY_MADE
from v2serve.stored_models import find_in_store

from .errors import ScoreError

USED_MODELS = "used_models"
"""The folder of the links. It is a model store."""
_STARTUP_TIMEOUT = 600
# With -m, Python would warn that the package has imported this module already.
_RUN_MAIN = f"from {__name__} import main; main()"


def link_used_models(model: UnpackedModel, store: Path) -> None:
    if not _may_be_pipeline(model):
        return
    with tempfile.TemporaryDirectory(prefix="v2serve-") as scratch:
        command = [sys.executable, "-P", "-B", "-c", _RUN_MAIN, str(model.folder), str(store.absolute()), scratch]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, cwd=model.folder, timeout=_STARTUP_TIMEOUT, check=False)
        except subprocess.TimeoutExpired:
            raise ScoreError(f"the model took more than {_STARTUP_TIMEOUT} s to load") from None
        refusal = Path(scratch, "refusal")
        if refusal.exists():
            raise ScoreError(refusal.read_text(encoding="utf-8"))


def _may_be_pipeline(model: UnpackedModel) -> bool:
    """Other models are spared the child. The hook may be in any of the archive's modules."""
    code = [] if model.info.handler in READY_MADE else model.folder.rglob("*.py")
    return any(b"Pipeline" in file.read_bytes() for file in code)


def _uses_of(model: UnpackedModel) -> list[str]:
    # Only the child imports torch.
    from v2serve.handlers.loading.finding import explain, find_handler
    from v2serve.handlers.loading.pipelines import is_pipeline, open_pipeline
    from v2serve.handlers.loading.private_modules import PrivateModules

    modules = PrivateModules(model.folder, {})
    try:
        with modules.visible():
            found = find_handler(model.info.handler, model.folder, modules.loader)
            context = new_context(model.folder, model.manifest, model.settings, None, 1)
            return open_pipeline(found(), context, None)[1].uses if is_pipeline(found) else []
    except Exception as error:
        raise ArchiveError(f"the model did not load: {explain(error)}") from None


def _link(folder: Path, store: Path, scratch: Path) -> None:
    wanted = list(_uses_of(open_folder(folder)))
    while wanted:
        source = find_in_store(store, wanted.pop())
        link = folder / USED_MODELS / source.name
        if is_model(source.path):  # a plain Hugging Face folder has only one version
            link /= f"{source.version}-{source.path.name}"
        if link.exists():
            continue
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.path)
        if is_model(source.path):
            used = source.open(Path(tempfile.mkdtemp(dir=scratch), "model"))
            wanted += _uses_of(used) if _may_be_pipeline(used) else []


def main() -> None:
    model_folder, model_store, scratch_folder = map(Path, sys.argv[1:])
    try:
        _link(model_folder, model_store, scratch_folder)
    except (ArchiveError, OSError) as problem:
        (scratch_folder / "refusal").write_text(str(problem), encoding="utf-8", errors="backslashreplace")
