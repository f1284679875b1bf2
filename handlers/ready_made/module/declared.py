"""Reads the inputs or outputs that a model's YAML declares."""

from collections.abc import Mapping
from typing import Any

from v2serve.handlers import Spec


def read_specs(role: str, section: Mapping[str, Any]) -> dict[str, Spec]:
    specs = {}
    for name, fields in section.items():
        try:
            specs[name] = Spec(**fields)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"handler.{role}.{name}: expected a datatype and a shape, got {fields!r} ({error})"
            ) from None
    return specs
