"""Two answers that Triton's C++ clients, and so perf_analyzer, can read only in a special form."""

from collections.abc import Mapping
from typing import Any

from v2serve.server.models.repository import Repository

_AGENTS = (b"libcurl-agent/", b"grpc-c++/")


def is_caller(headers: Mapping[bytes, bytes]) -> bool:
    return headers.get(b"user-agent", b"").startswith(_AGENTS)


def adapt_config(config: dict[str, Any]) -> dict[str, Any]:
    """perf_analyzer can make an input that has only the axis of rows only if the user gives that axis with --shape."""
    if not config["max_batch_size"] or all(spec["dims"] or spec["optional"] for spec in config["input"]):
        return config
    whole = {role: [spec | {"dims": [-1, *spec["dims"]]} for spec in config[role]] for role in ("input", "output")}
    return config | whole | {"max_batch_size": 0}


def adapt_statistics(statistics: dict[str, Any], repository: Repository) -> dict[str, Any]:
    """perf_analyzer looks a version up by its whole part, and keeps the first that it finds."""
    listed = sorted(statistics["model_stats"], key=lambda row: repository.find(row["name"]).version != row["version"])
    return {"model_stats": [row | {"version": row["version"].partition(".")[0]} for row in listed]}
