"""Words where a pipeline's time goes, for `v2serve status`."""

from .readings import Activity


def pipeline_lines(label: str, total: Activity) -> list[str]:
    requests, seconds = total.requests, total.counts["request_seconds"]
    if not (requests and seconds):
        return [f"{label} is a pipeline that uses {', '.join(total.model.uses)}"]

    def share(spent: float) -> str:
        return f"{1000 * spent / requests:.1f} ms ({min(1, spent / seconds):.0%})"

    lines = [f"{label} is a pipeline. Of a request's {1000 * seconds / requests:.1f} ms:"]
    for name, times in sorted(total.model.calls.items(), key=lambda item: -item[1].waited_seconds):
        each = 1000 / (times.calls or 1)
        failed = f"; {times.failed} failed" if times.failed else ""
        lines.append(
            f"  {share(times.waited_seconds)} waiting for {name}: {times.calls / requests:.1f} calls of "
            f"{each * times.seconds:.1f} ms, {each * times.queue_seconds:.1f} ms of that in its queue{failed}"
        )
    working = sum(total.counts[stage] for stage in total.stage_shares)
    return [*lines, f"  {share(working)} in its own code", f"  {share(total.counts['queue'])} in its own queue"]
