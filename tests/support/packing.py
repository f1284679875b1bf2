import subprocess
import sys
from pathlib import Path

import yaml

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
