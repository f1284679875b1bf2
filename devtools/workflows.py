"""Makes workflow archives with TorchServe's own archiver."""

import subprocess
import sys
import tempfile
from pathlib import Path


def archive_workflow(store: Path, name: str, spec: str, functions: str) -> Path:
    """`spec` is the text of the YAML, and `functions` that of the handler file."""
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.yaml").write_text(spec)
        Path(folder, "functions.py").write_text(functions)
        command = [sys.executable, "-m", "workflow_archiver.workflow_packaging", "--workflow-name", name]
        command += ["--spec-file", "spec.yaml", "--handler", "functions.py", "--export-path", str(store.absolute())]
        subprocess.run(command, cwd=folder, check=True)
    return store / f"{name}.war"
