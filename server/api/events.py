"""Server-sent events: the one way in which the REST routes stream."""

import re
from collections.abc import Callable
from functools import lru_cache

from v2serve.envelopes.codecs.json_writer import as_event
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.ipc.messages import Done, ReplyChunk
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response

# The last line is for nginx, which would hold events back.
_HEADERS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
_BINARY_HEADERS = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_EVENT_STREAM = b"text/event-stream"
_OFFERED = (_EVENT_STREAM, b"application/json", b"application/octet-stream", b"application/*", b"*/*")
_QUALITY = re.compile(rb";\s*q=([01](?:\.\d*)?|\.\d+)")


@lru_cache(16)
def prefers_events(accept: bytes) -> bool:
    """Reads an Accept header. The highest quality wins, then a type with no wildcard, then the first listed."""
    best, best_rank = b"", (0.0, True)
    for entry in accept.lower().split(b","):
        media_type = entry.partition(b";")[0].strip()
        if media_type in _OFFERED:
            quality = _QUALITY.search(entry)
            rank = (float(quality[1]) if quality else 1.0, b"*" not in media_type)
            if rank > best_rank:
                best, best_rank = media_type, rank
    return best == _EVENT_STREAM


def plain_response(reply: Done) -> HttpResponse:
    if reply.json_length is None:
        return HttpResponse(reply.status, reply.body)
    return HttpResponse(reply.status, reply.body, _BINARY_HEADERS % reply.json_length)


class Events:
    """The outlet of a request that may be answered with events."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request

    @property
    def unsent_bytes(self) -> int:
        return self._request.connection.transport.get_write_buffer_size()

    def send(self, chunk: ReplyChunk) -> None:
        self._request.send(chunk.body, _HEADERS)

    def end(self, reply: Done) -> HttpResponse:
        is_events = not reply.body or reply.body.startswith(b"data: ")  # only the worker knows what was asked for
        return HttpResponse(200, reply.body, _HEADERS) if is_events else plain_response(reply)

    def fail(self, error: V2Error, refuse: Callable[[V2Error], Reply] = Reply.of_error) -> HttpResponse:
        """Before the first event an error has its status. After that it is the last event."""
        response = error_response(error, refuse(error))
        if self._request.is_answering:
            response.body = as_event(response.body)
        return response
