import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from model_archiver import ModelArchiver, ModelArchiverConfig

from support import MODELS
from v2serve.archives import writer

V2SERVE = str(Path(sys.executable).with_name("v2serve"))


def v2serve(*arguments, **options):
    return subprocess.run([V2SERVE, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def pack(store, name, handler, settings=None, **recipe):
    """Packs without the check, which costs an import of torch and would refuse a model that is broken on purpose."""
    store.mkdir(parents=True, exist_ok=True)
    config = None
    if settings:
        config = store.parent / f"{name}.yaml"
        config.write_text(yaml.safe_dump(settings))
    handler = str(MODELS / handler) if ".py" in str(handler) else handler
    return writer.pack(
        writer.Recipe(name=name, handler=handler, config=config, **recipe), store, lambda _: None, force=True
    )


def pack_by_command(store, name, *arguments, settings=None):
    if settings:
        config = store.parent / f"{name}.yaml"
        config.write_text(yaml.safe_dump(settings))
        arguments += ("--config", config)
    done = v2serve("pack", name, "--model-store", store, *arguments)
    assert done.returncode == 0, done.stderr


def archive_for_torchserve(store, name, handler, settings=None, version="1.0", file=None, **options):
    """Makes an archive with torch-model-archiver."""
    store.mkdir(parents=True, exist_ok=True)
    if settings:
        config = store.parent / f"{name}.yaml"
        config.write_text(yaml.safe_dump(settings))
        options["config_file"] = str(config)
    with tempfile.TemporaryDirectory() as folder:
        ModelArchiver.generate_model_archive(
            ModelArchiverConfig(name, str(MODELS / "stock" / handler), version, export_path=folder, **options)
        )
        (made,) = Path(folder).iterdir()
        return Path(shutil.move(made, store / (file or made.name)))
