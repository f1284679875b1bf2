"""`v2serve serve`."""

import os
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
    targets: Annotated[
        list[str],
        Argument(
            help="Each is a Hugging Face id, a model's folder or file, a handler's FILE.py, or an archive. "
            "NAME=TARGET names it."
        ),
    ],
    name: Annotated[str | None, Option(help="The model's name.  [default: the target's name]")] = None,
    handler: HandlerOption = None,
    model: ModelOption = None,
    model_file: ModelFileOption = None,
    config: ConfigOption = None,
    extra_files: ExtraFilesOption = None,
    trust_remote_code: TrustOption = False,
    reload: Annotated[bool, Option("--reload", help="Load a model again when its files change.")] = False,
    debug: Annotated[bool, Option("--debug", help="Stop at breakpoint(), with one worker and no timeouts.")] = False,
) -> None:
    """Serve models from where they are, with nothing packed."""
    # The other commands should not wait for the server's imports.
    from v2serve.server import app
    from v2serve.server.dev.store import DevStore
    from v2serve.server.dev.target import Target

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
    for_one = {"name": name, "handler": handler, "model": model, "model-file": model_file, "config": config}
    for flag, value in (for_one | {"extra-files": extra_files or None}).items():
        if value is not None and len(targets) > 1:
            cure = "write NAME=TARGET" if flag == "name" else "pack that model first, and serve its archive"
            raise BadParameter(f"--{flag} describes one model, but there are {len(targets)} targets: {cure}")
    found: dict[str, Target] = {}
    for argument in targets:
        chosen_name, target = _split_name(argument, name)
        default_name, path, recipe = resolve_target(target, given)
        model_name = chosen_name or default_name
        if model_name in found:
            raise BadParameter(f"two targets would be named {model_name!r}: name one, as in other={target}")
        recipe = recipe and replace(recipe, name=model_name)
        found[model_name] = Target(model_name, path.absolute(), recipe, reload, trust_remote_code)
    app.serve(replace(options, no_config_snapshots=True), DevStore(list(found.values()), debug))


def _split_name(argument: str, name: str | None) -> tuple[str | None, str]:
    """Returns the model's name, if one was given, and its target. A path that exists is taken whole."""
    before, equals, after = argument.partition("=")
    is_path = "/" in before or any(map(os.path.lexists, (argument, argument.rpartition(":")[0])))
    if equals and not is_path:
        if name is not None:
            raise BadParameter(f"{argument} names the model, so --name cannot")
        name, argument = before, after
    if name is not None:
        check_name(name)
    return name, argument
