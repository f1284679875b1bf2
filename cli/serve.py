"""`v2serve serve`."""

import inspect
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from v2serve.archives.errors import ArchiveError
from v2serve.archives.hub import download, is_hub_id
from v2serve.archives.in_place import name_for, tidy_name
from v2serve.archives.kinds import is_pretrained
from v2serve.archives.reader import check_name, is_model, peek
from v2serve.archives.upload import MODELS_FOLDER
from v2serve.archives.writer import HANDLER_FILE, Recipe
from v2serve.server.options import Options

from .pack import ConfigOption, ExtraFilesOption, HandlerOption, ModelFileOption, ModelOption, TrustOption, all_listed
from .start import start

_ONLY_FOR_A_STORE = ("context", "model_store", "models", "more_models", "state_dir")


def serve(
    context: Context,
    target: Annotated[
        str, Argument(help="A Hugging Face id, a model's folder or file, a handler's FILE.py, or an archive.")
    ],
    name: Annotated[str | None, Option(help="The model's name.  [default: the target's]")] = None,
    handler: HandlerOption = None,
    model: ModelOption = None,
    model_file: ModelFileOption = None,
    config: ConfigOption = None,
    extra_files: ExtraFilesOption = None,
    trust_remote_code: TrustOption = False,
    reload: Annotated[bool, Option("--reload", help="Load the model again when its files change.")] = False,
    debug: Annotated[bool, Option("--debug", help="Stop at breakpoint(), with one worker and no timeouts.")] = False,
    **flags: Any,
) -> None:
    """Serve one model from where it is, with nothing packed."""
    if name is not None:
        check_name(name)
    if debug and (flags["engine"] != "embedded" or flags["workers"] not in (None, 1)):
        raise BadParameter("--debug needs the embedded engine, and one worker")
    given = Recipe(
        name="",
        handler=handler,
        model=model,
        model_file=model_file,
        config=config,
        extra_files=all_listed(extra_files),
        trust_remote_code=trust_remote_code,
    )

    def run(options: Options) -> None:
        from v2serve.server import app, workbench  # the other commands should not wait for their imports

        own_name, path, recipe = _resolve(target, given)
        recipe = recipe and replace(recipe, name=name or own_name)
        store = workbench.Workbench(name or own_name, path.absolute(), recipe, reload, debug, trust_remote_code)
        app.serve(replace(options, wait_for_store=False, no_config_snapshots=True), store)

    context.obj = run
    start(context, **flags)


def _resolve(target: str, given: Recipe) -> tuple[str, Path, Recipe | None]:
    """The model's name, its path, and its recipe unless it is packed."""
    if code := HANDLER_FILE.fullmatch(target):
        if given.handler:
            raise BadParameter(f"{target} is a handler, so --handler cannot name another")
        if not (path := Path(os.path.expanduser(code[1]))).is_file():
            raise ArchiveError(f"{path}: no such file")
        return name_for(path), path, replace(given, handler=target, model=given.model and str(_fetch(given.model)))
    if given.model:
        raise BadParameter(f"{target} is a model, so --model cannot name another")
    if is_model(path := _fetch(target)):
        if not (given.trust_remote_code or os.path.exists(os.path.expanduser(target))):
            raise ArchiveError(f"{target} is an unpacked archive, which runs code of its own: give --trust-remote-code")
        if given != Recipe(name="", extra_files=[], trust_remote_code=given.trust_remote_code):
            raise BadParameter(f"{target} is packed, with its own handler, files and settings")
        return tidy_name(peek(path)[0] or name_for(path)), path, None
    is_unknown = path.is_dir() and not given.handler and not is_pretrained(path)
    if is_unknown and ((path / MODELS_FOLDER).is_dir() or any(map(is_model, path.iterdir()))):
        raise ArchiveError(f"{target} is a model store: serve it with `v2serve start --model-store {target}`")
    return name_for(path), path, replace(given, model=str(path))


def _fetch(model: str) -> Path:
    """A hub model stays in the hub's own cache."""
    if not model:
        raise ArchiveError("expected a path or a Hugging Face id, got an empty word")
    if os.path.exists(path := Path(os.path.expanduser(model))):
        return path
    if not is_hub_id(model):
        raise ArchiveError(f"{model}: no such file or folder, nor is it a Hugging Face id, like ORGANISATION/MODEL")
    print(f"fetching {model} from Hugging Face, unless it is in the cache", file=sys.stderr)
    return download(model)[0]


def _with_the_flags_of_start(signature: inspect.Signature) -> inspect.Signature:
    *own, _ = signature.parameters.values()
    flags = [flag for name, flag in inspect.signature(start).parameters.items() if name not in _ONLY_FOR_A_STORE]
    return signature.replace(parameters=[*own, *flags])


serve.__signature__ = _with_the_flags_of_start(inspect.signature(serve))  # type: ignore[attr-defined]
serve.__annotations__ |= start.__annotations__
