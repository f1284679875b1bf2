"""The metrics port's one route of its own."""

from prometheus_client import CONTENT_TYPE_LATEST

from v2serve.server.models.metrics import Metrics
from v2serve.server.transport.http1 import Answer
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse


async def scrape(metrics: Metrics, probes: Answer, request: HttpRequest) -> HttpResponse:
    """Probes are answered here too, as a kubelet has no client certificate."""
    if request.target.startswith("/v2/health/"):
        return await probes(request)
    if request.target.partition("?")[0] != "/metrics":
        return HttpResponse(404, b"the metrics are at /metrics\n", b"Content-Type: text/plain\r\n")
    return HttpResponse(200, metrics.text(), f"Content-Type: {CONTENT_TYPE_LATEST}\r\n".encode())
