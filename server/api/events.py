"""Server-sent events: the one way in which the REST routes stream."""

from collections.abc import Awaitable, Callable

from v2serve.envelopes.codecs.json_writer import as_event
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.transport.http_messages import JSON_TYPE, HttpRequest, HttpResponse, error_response

# The last line is for nginx, which would hold events back.
_HEADERS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
_BINARY_HEADERS = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


def plain_response(reply: Reply) -> HttpResponse:
    binary = reply.json_length is not None
    return HttpResponse(reply.status, reply.body, _BINARY_HEADERS % reply.json_length if binary else JSON_TYPE)


class Events:
    """Before the first event an error has its own status. After it, it is the last event."""

    def __init__(self, request: HttpRequest, refuse: Callable[[V2Error], Reply] = Reply.of_error) -> None:
        self._request = request
        self._refuse = refuse

    @property
    def unsent_bytes(self) -> int:
        return self._request.connection.transport.get_write_buffer_size()

    def send(self, chunk: Reply) -> None:
        self._request.send(chunk.body, _HEADERS)

    async def respond(self, answering: Awaitable[Reply]) -> HttpResponse:
        try:
            reply = await answering
        except V2Error as error:
            reply = self._refuse(error)
            if not self._request.is_answering:
                return error_response(error, reply)
        if reply.status != 200:
            return HttpResponse(reply.status, as_event(reply.body) if self._request.is_answering else reply.body)
        is_events = not reply.body or reply.body.startswith(b"data: ")  # only the worker knows what was asked for
        return HttpResponse(200, reply.body, _HEADERS) if is_events else plain_response(reply)
