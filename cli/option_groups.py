"""Lets several commands share options that are declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def option_group(name: str, build: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of `build` as options. The command receives what `build` returns as `name`."""
    group = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            values[name] = build(**{key: values.pop(key) for key in group})
            command(**values)

        kept = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*kept, *group.values())]
        # typer reads both of these.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
