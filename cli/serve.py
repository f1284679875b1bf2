"""`v2serve serve`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, BadParameter, Option

from v2serve.archives.reader import check_name
from v2serve.archives.targets import resolve_target
from v2serve.archives.writer import Recipe
from v2serve.server.options import Options

from .option_groups import option_group
from .pack import ConfigOption, ExtraFilesOption, HandlerOption, ModelFileOption, ModelOption, TrustOption, all_listed
from .start import server_options


@option_group("options", server_options)
def serve(
    options: Options,
    target: Annotated[
        str, Argument(help="A Hugging Face id, a model's folder or file, a handler's FILE.py, or an archive.")
    ],
    name: Annotated[str | None, Option(help="The model's name.  [default: the target's name]")] = None,
    handler: HandlerOption = None,
    model: ModelOption = None,
    model_file: ModelFileOption = None,
    config: ConfigOption = None,
    extra_files: ExtraFilesOption = None,
    trust_remote_code: TrustOption = False,
    reload: Annotated[bool, Option("--reload", help="Load the model again when its files change.")] = False,
    debug: Annotated[bool, Option("--debug", help="Stop at breakpoint(), with one worker and no timeouts.")] = False,
) -> None:
    """Serve one model from where it is, with nothing packed."""
    # The other commands should not wait for the server's imports.
    from v2serve.server import app
    from v2serve.server.dev.store import DevStore

    if name is not None:
        check_name(name)
    if debug and (options.engine != "embedded" or options.workers not in (None, 1)):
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
    target_name, path, recipe = resolve_target(target, given)
    name = name or target_name
    if recipe:
        recipe = replace(recipe, name=name)
    store = DevStore(name, path.absolute(), recipe, reload, debug, trust_remote_code)
    app.serve(replace(options, no_config_snapshots=True), store)
