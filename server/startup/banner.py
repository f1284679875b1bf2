"""What the server prints once its models are loaded."""

import shlex
from collections import Counter
from dataclasses import replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from v2serve.server.logs import show_always
from v2serve.server.models.pin_report import pinned_lines
from v2serve.server.models.repository import Repository
from v2serve.server.transport.listeners import Address


def print_banner(
    repository: Repository, addresses: dict[str, Address], engine: str, gpu_problem: str, key_hint: str
) -> None:
    models = repository.models
    columns = ("Model", "Version", "State", "Workers", "Precision", "Feeders", "Threads", "Batch size")
    table = Table(*columns, box=None, pad_edge=False)
    for model in models:
        cells: list[object] = ["no workers" if model.is_parked else "failed"]
        if instance := model.instance:
            info, plan = instance.runner.info, instance.plan
            devices = Counter("cpu" if info.device == "cpu" else f"cuda:{index}" for index in plan.gpu_ids)
            workers = ", ".join(f"{count} on {device}" for device, count in devices.items())
            cells = ["ready", workers, info.precision or "its own", plan.feeders, plan.threads or "", plan.window]
        table.add_row(*(Text(str(cell)) for cell in (model.name, model.version, *cells)))
    console = Console(highlight=False, markup=False, emoji=False, width=1000)  # a narrower table would cut names short
    with console.capture() as drawn:
        console.print(table if models else "No models are loaded. `v2serve pack` puts one in the store.")
    grpc = [str(own) + " (TLS)" * bool(own.tls) for role, own in addresses.items() if "grpc" in role.lower()]
    rest = addresses["http"]
    local = replace(rest, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(rest.host, rest.host))
    pinned = pinned_lines(repository.pinned(), local.url)
    unbatched = {f"{m.name} {m.version}": m.instance.runner.info.unbatched_reason for m in models if m.instance}
    lines = [
        drawn.get().rstrip("\n"),
        *(f"{model.name} did not load: {model.failure}" for model in models if model.failure and not model.is_parked),
        *(f"{label} gets a forward for each request: {reason}" for label, reason in unbatched.items() if reason),
        *([f"THE GPU IS NOT USED: {gpu_problem}"] if gpu_problem else []),
        *(["", *pinned] if pinned else []),
        "",
        f"Engine   {engine}",
        f"REST     {addresses['http'].url}",
        f"gRPC     {' and '.join(grpc)}",
        *([f"Manage   {addresses['management'].url}/models"] if "management" in addresses else []),
        f"Metrics  {addresses['metrics'].url}/metrics" if "metrics" in addresses else "Metrics  off",
    ]
    key = f' -H "Authorization: Bearer {key_hint}"' if key_hint else ""
    examples = [(m.name, m.instance.runner.info.example) for m in models if m.instance]
    tries = [
        f"  curl {local.url}/v2/models/{name}/infer -d {shlex.quote(example)}{key}"
        for name, example in dict(examples).items()
        if example
    ]
    show_always("\n".join([*lines, *(["", "Try:", *tries[:3]] if tries else [])]))
