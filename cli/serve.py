"""`v2serve serve`."""

import inspect
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from v2serve.archives.reader import check_name
from v2serve.archives.targets import resolve_target
from v2serve.archives.writer import Recipe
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
        from v2serve.server import app
        from v2serve.server.dev import store as workbench  # the other commands should not wait for their imports

        own_name, path, recipe = resolve_target(target, given)
        recipe = recipe and replace(recipe, name=name or own_name)
        store = workbench.DevStore(name or own_name, path.absolute(), recipe, reload, debug, trust_remote_code)
        app.serve(replace(options, wait_for_store=False, no_config_snapshots=True), store)

    context.obj = run
    start(context, **flags)


def _with_the_flags_of_start(signature: inspect.Signature) -> inspect.Signature:
    *own, _ = signature.parameters.values()
    flags = [flag for name, flag in inspect.signature(start).parameters.items() if name not in _ONLY_FOR_A_STORE]
    return signature.replace(parameters=[*own, *flags])


serve.__signature__ = _with_the_flags_of_start(inspect.signature(serve))  # type: ignore[attr-defined]
serve.__annotations__ |= start.__annotations__
