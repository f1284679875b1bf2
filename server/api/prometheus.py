"""The metrics port's route."""

import asyncio
import time
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST

from v2serve.server.observe.metrics import Metrics
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse

_PLAIN_TEXT = b"Content-Type: text/plain\r\n"
# Scrapes need no key, so a rendering is followed by a pause this many times as long.
_PAUSE_FACTOR = 3


class MetricsApi:
    def __init__(self, metrics: Metrics, is_enabled: Callable[[], bool]) -> None:
        self._metrics = metrics
        self._is_enabled = is_enabled
        self._lock = asyncio.Lock()
        self._text = b""
        self._rendered_at = self._paused_until = 0.0

    async def scrape(self, request: HttpRequest) -> HttpResponse:
        if request.target.partition("?")[0] != "/metrics":
            return HttpResponse(404, b"the metrics are at /metrics\n", _PLAIN_TEXT)
        if not self._is_enabled():
            return HttpResponse(404, b"there are no metrics, as enable_metrics_api is false\n", _PLAIN_TEXT)
        async with self._lock:
            if self._rendered_at <= request.arrived_at:  # Scrapes that wait together share one rendering.
                await self._render()
        return HttpResponse(200, self._text, f"Content-Type: {CONTENT_TYPE_LATEST}\r\n".encode())

    async def _render(self) -> None:
        await asyncio.sleep(self._paused_until - time.monotonic())
        self._rendered_at, start = time.monotonic(), time.thread_time()
        self._text = self._metrics.text()
        self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - start)
