"""Describes what operators have pinned, for the banner and for `v2serve status`."""

from typing import Any


def pinned_lines(pinned: dict[str, Any], url: str) -> list[str]:
    """`pinned` is what `Repository.pinned` returns."""
    if not pinned["models"]:
        return []
    place = f"kept in {pinned['file']}" if pinned["file"] else "until the server stops"
    lines = [f"Pinned by operators, {place}:"]
    for pin in pinned["models"]:
        lines.append(f"  {pin['name']}: {pin['pins']}")
        lines += [f"    {pin[key]}" for key in ("note", "warning") if key in pin]
        if pinned["model_control"]:
            lines.append(f"    To release it: v2serve release {pin['name']} --url {url}")
    if not pinned["model_control"]:
        lines.append("  To release one: POST /models/NAME/release, where the management API may change models,")
        lines.append("  or `v2serve release NAME`, once the server is started with --model-control.")
    if pinned["file"]:
        lines.append("  To release all, delete that file and restart. A start with --ncs ignores it.")
    return lines
