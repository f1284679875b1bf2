"""Two answers that Triton's C++ clients, and so perf_analyzer, can read only in a form of their own."""

from collections.abc import Mapping
from typing import Any

from v2serve.server.models.repository import Repository

_AGENTS = (b"libcurl-agent/", b"grpc-c++/")


def is_asking(headers: Mapping[bytes, bytes]) -> bool:
    return headers.get(b"user-agent", b"").startswith(_AGENTS)


def its_config(config: dict[str, Any]) -> dict[str, Any]:
    """It cannot make an input that has only the axis of rows, unless that axis is the user's to give with --shape."""
    if not config["max_batch_size"] or all(own["dims"] or own["optional"] for own in config["input"]):
        return config
    whole = {role: [own | {"dims": [-1, *own["dims"]]} for own in config[role]] for role in ("input", "output")}
    return config | whole | {"max_batch_size": 0}


def its_statistics(statistics: dict[str, Any], repository: Repository) -> dict[str, Any]:
    """It looks a version up by its whole part, and keeps the first that it finds."""
    listed = sorted(statistics["model_stats"], key=lambda own: repository.find(own["name"]).version != own["version"])
    return {"model_stats": [own | {"version": own["version"].partition(".")[0]} for own in listed]}
