"""What the server prints once its models are loaded."""

import shlex
from collections import Counter
from dataclasses import replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from v2serve.common.sizes import budget_lines
from v2serve.server.logs import show_always
from v2serve.server.models.model import Model
from v2serve.server.models.pin_report import pinned_lines
from v2serve.server.models.repository import Repository
from v2serve.server.transport.listeners import Address


def print_banner(
    repository: Repository, addresses: dict[str, Address], backend: str, gpu_problem: str, key_hint: str
) -> None:
    models = repository.models
    rest = addresses["http"]
    local_url = replace(rest, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(rest.host, rest.host)).url
    lines = [_table(models) if models else "No models are loaded. `v2serve pack` puts one in the store."]
    examples = {}
    for model in models:
        if model.failure and not model.is_parked:
            lines.append(f"{model.name} did not load: {model.failure}")
        if model.instance and model.reason:
            lines.append(f"{model.name} is not ready: {model.reason}")
        if model.instance:
            info = model.instance.pool.info
            examples[model.name] = info.example
            if info.unbatched_reason:
                lines.append(f"{model.name} {model.version} gets a forward for each request: {info.unbatched_reason}")
            if info.equal_to_the_bit is not None:
                equality = "to the bit" if info.equal_to_the_bit else "within rounding"
                lines.append(f"{model.name} {model.version}: answers alone and in a batch are equal {equality}")
    if gpu_problem:
        lines.append(f"THE GPU IS NOT USED: {gpu_problem}")
    pinned = pinned_lines(repository.pinned(), local_url)
    if pinned:
        lines += ["", *pinned]

    grpc = [f"{at} (TLS)" if at.tls else str(at) for role, at in addresses.items() if "grpc" in role.lower()]
    lines += ["", f"Engine   {backend}", *budget_lines(repository.memory)]
    lines += [f"REST     {rest.url}", f"gRPC     {' and '.join(grpc)}"]
    if "management" in addresses:
        lines.append(f"Manage   {addresses['management'].url}/models")
    lines.append(f"Metrics  {addresses['metrics'].url}/metrics" if "metrics" in addresses else "Metrics  off")

    key = f' -H "Authorization: Bearer {key_hint}"' if key_hint else ""
    commands = [
        f"  curl {local_url}/v2/models/{name}/infer -d {shlex.quote(example)}{key}"
        for name, example in examples.items()
        if example
    ]
    if commands:
        lines += ["", "Try:", *commands[:3]]
    show_always("\n".join(lines))


def _table(models: list[Model]) -> str:
    columns = ("Model", "Version", "State", "Workers", "Precision", "Feeders", "Threads", "Batch size")
    table = Table(*columns, box=None, pad_edge=False)
    for model in models:
        cells: list[object] = ["no workers" if model.is_parked else "failed"]
        if model.instance and model.instance.is_cold:
            cells = ["on demand"]
        elif model.instance:
            info, plan = model.instance.pool.info, model.instance.plan
            devices = Counter("cpu" if info.device == "cpu" else f"cuda:{index}" for index in plan.gpu_ids)
            workers = ", ".join(f"{count} on {device}" for device, count in devices.items())
            state = "ready" if model.ready else "not ready"
            cells = [state, workers]
            if not info.uses:  # A pipeline runs no forward.
                cells += [info.precision or "its own", plan.feeders, plan.threads or "", plan.batch_size]
        table.add_row(*(Text(str(cell)) for cell in (model.name, model.version, *cells)))
    console = Console(highlight=False, markup=False, emoji=False, width=1000)  # A narrower table would cut names short.
    with console.capture() as drawn:
        console.print(table)
    return drawn.get().rstrip("\n")
