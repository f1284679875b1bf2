"""`v2serve pack`."""

import glob
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from v2serve.archives import upload, writer
from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import MANIFEST
from v2serve.common.archive_info import READY_MADE

LOADED_SUFFIX = ".loaded"
# Full collections take a third of the time of importing torch, so they are put off before that import.
_RUN_CHECK = "import gc; gc.set_threshold(700, 10, 1000); from v2serve.cli.check import main; main()"

HandlerOption = Annotated[
    str | None,
    Option(
        help=f"Your handler, as FILE.py or FILE.py:NAME, or a ready-made one: {', '.join(READY_MADE)}.  "
        "[default: the ready-made one that suits the model]"
    ),
]
ModelOption = Annotated[str | None, Option(help="The model: a file, a folder, or a Hugging Face id.")]
ModelFileOption = Annotated[
    Path | None, Option(help="The Python file that defines the torch module, if --model holds only its weights.")
]
ConfigOption = Annotated[
    Path | None, Option(help="A YAML file of the model's settings.  [default: a model-config.yaml beside it]")
]
TrustOption = Annotated[
    bool,
    Option(
        "--trust-remote-code",
        help="Let the model run code of its own, such as a pickle or the Python files that come with it.",
    ),
]
ExtraFilesOption = Annotated[
    list[Path] | None, Option(metavar="PATHS", help="Files or folders to add, with commas between. May be repeated.")
]


def pack(
    name: Annotated[str, Argument(help="The model's name.")],
    handler: HandlerOption = None,
    model: ModelOption = None,
    model_file: ModelFileOption = None,
    config: ConfigOption = None,
    version: Annotated[str, Option(help="The model's version.")] = "1.0",
    extra_files: ExtraFilesOption = None,
    requirements: Annotated[
        Path | None, Option(help="A requirements.txt of the packages that the handler needs.")
    ] = None,
    model_store: Annotated[Path | None, Option(help="Where the archive goes.  [default: model_store]")] = None,
    upload_folder: Annotated[
        Path | None, Option(help="Write a folder for KServe instead, in TorchServe's layout.")
    ] = None,
    bundle: Annotated[bool, Option("--bundle", help="Include v2serve, for a TorchServe that lacks it.")] = False,
    batch_multi_input: Annotated[
        bool, Option("--batch-multi-input", help="Let a TorchServe handler's requests of several inputs share a batch.")
    ] = False,
    trust_remote_code: TrustOption = False,
    load: Annotated[bool, Option(help="Load the model and warm it up, as a check.")] = True,
    force: Annotated[bool, Option("--force", help="Replace an archive of the same name and version.")] = False,
) -> None:
    """Write a model archive, after checking that it serves."""
    if upload_folder and model_store:
        raise BadParameter("give either --model-store or --upload-folder")
    recipe = writer.Recipe(
        name=name,
        handler=handler,
        model=model,
        model_file=model_file,
        config=config,
        version=version,
        extra_files=all_listed(extra_files),
        requirements=requirements,
        bundle=bundle,
        batch_multi_input=batch_multi_input,
        trust_remote_code=trust_remote_code,
    )
    store = upload_folder / upload.MODELS_FOLDER if upload_folder else model_store or Path("model_store")
    archive = writer.pack(recipe, store, partial(_check, load=load), force)
    size = archive.stat().st_size
    shown_size = f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.0f} kB"
    print(f"wrote {archive} ({shown_size})")
    if upload_folder:
        print(f"wrote {upload.list_in_config(upload_folder, archive)}")


def all_listed(extra_files: list[Path] | None) -> list[Path]:
    """Expands commas and patterns, as torch-model-archiver does. A path that exists is taken as it is."""
    paths: list[str] = []
    for given in map(str, extra_files or ()):
        names = [given] if os.path.lexists(given) else filter(None, map(str.strip, given.split(",")))
        for name in names:
            matches = [] if os.path.lexists(name) else sorted(glob.glob(name))
            paths += matches or [name]
    return [Path(path) for path in paths]


def _with_requirements(folder: Path, load: bool) -> dict[str, str]:
    """Installs them beside the staged folder, as a server would. Returns an environment in which they are found."""
    from v2serve.server.models.requirements import Installation  # the other commands should not wait for this import

    print("installing the requirements into a temporary folder, to check the handler with them", file=sys.stderr)
    installation = Installation(folder / "requirements.txt", folder.with_name("packages"))
    with installation.log.open("wb") as log:
        pip = subprocess.run(
            installation.command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False
        )
    if pip.returncode and load:
        raise ArchiveError(
            f"{installation.failure()}\n(If they install only where the model is served, add --no-load.)"
        )
    if pip.returncode:
        print(f"warning: {installation.failure()}", file=sys.stderr)
    paths = [str(installation.packages), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _check(folder: Path, load: bool) -> None:
    has_requirements = json.loads((folder / MANIFEST).read_bytes())["model"].get("requirementsFile")
    environment = _with_requirements(folder, load) if has_requirements else None
    report = folder.with_name("report.txt")
    command = [sys.executable, "-P", "-c", _RUN_CHECK, str(folder), "load" if load else "import", str(report)]
    status = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, check=False).returncode
    if report.exists():
        raise ArchiveError(report.read_text(encoding="utf-8"))
    if status and report.with_suffix(LOADED_SUFFIX).exists():
        print(
            "warning: answers alone and in a batch were not compared, as a made-up request hung or ended the handler's "
            "process. The check will run again when the model is served. Bound its inputs' values in their Specs.",
            file=sys.stderr,
        )
    elif status:
        raise ArchiveError(f"the handler's process ended with status {status} while it was being checked")
