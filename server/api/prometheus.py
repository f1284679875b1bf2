"""The metrics port's one route."""

from prometheus_client import CONTENT_TYPE_LATEST

from v2serve.server.models.metrics import Metrics
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse


async def scrape(metrics: Metrics, request: HttpRequest) -> HttpResponse:
    if request.target.partition("?")[0] != "/metrics":
        return HttpResponse(404, b"the metrics are at /metrics\n", b"Content-Type: text/plain\r\n")
    return HttpResponse(200, metrics.text(), f"Content-Type: {CONTENT_TYPE_LATEST}\r\n".encode())
