"""The module that TorchServe imports from an archive. It applies our envelope, as no TorchServe setting can."""

from pathlib import Path

from v2serve.common.archive_info import INFO_FILE, ArchiveInfo

ENTRY_MODULE = "v2serve_entry"
ENTRY_FILE = f"{ENTRY_MODULE}.py"

_SOURCE = '''"""Written by v2serve. The handler that it serves is named in v2serve.json."""

try:
    from v2serve.handlers.entry import Entry
except ImportError as error:
    # TorchServe would follow an ImportError with a misleading one of its own.
    raise RuntimeError(f"{error}: install v2serve beside TorchServe, or pack with --bundle") from error

handle = Entry()
'''


def write_entry(model_dir: Path, info: ArchiveInfo) -> None:
    (model_dir / ENTRY_FILE).write_text(_SOURCE, encoding="utf-8")
    (model_dir / INFO_FILE).write_text(info.dumps(), encoding="utf-8")
