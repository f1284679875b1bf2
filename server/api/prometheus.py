"""The metrics port's route."""

from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST

from v2serve.server.models.metrics import Metrics
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

_PLAIN_TEXT = b"Content-Type: text/plain\r\n"


async def scrape(metrics: Metrics, is_enabled: Callable[[], bool], request: HttpRequest) -> HttpResponse:
    if request.target.partition("?")[0] != "/metrics":
        return HttpResponse(404, b"the metrics are at /metrics\n", _PLAIN_TEXT)
    if not is_enabled():
        return HttpResponse(404, b"there are no metrics, as enable_metrics_api is false\n", _PLAIN_TEXT)
    return HttpResponse(200, metrics.text(), f"Content-Type: {CONTENT_TYPE_LATEST}\r\n".encode())
