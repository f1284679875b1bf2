"""What RFC 9112 asks of an HTTP/1.1 server, and the choice between a whole reply and events."""

import json

import pytest

from support.echo_ports import connect, running_echo
from v2serve.server.api.events import prefers_events
from v2serve.server.transport.http_messages import HttpResponse

CHUNKS = b"2\r\nok\r\n0\r\n\r\n"


@pytest.fixture
def echo(monkeypatch):
    yield from running_echo(monkeypatch)


@pytest.fixture
def streaming(echo):
    """Its answer has the status that the path names, and is streamed unless the query says `whole`."""

    async def answer(request):
        status, _, query = request.target[1:].partition("?")
        if query != "whole":
            request.send(b"one", b"", int(status))
        return HttpResponse(int(status), b"two", b"")

    echo.http_port.answer = answer
    return echo


def message(*lines, start=b"POST / HTTP/1.1", body=b""):
    return b"\r\n".join([start, *lines, b"", body])


def read_head(replies):
    status = int(replies.readline().split()[1])
    return status, dict(line.strip().lower().split(b": ") for line in iter(replies.readline, b"\r\n"))


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (message(), 400, "one Host header, got 0"),
        (message(b"Host: a", b"host: a"), 400, "one Host header, got 2"),
        (message(b"Host: a", b"Host: b", start=b"GET / HTTP/1.0"), 400, "one Host header, got 2"),
        (message(b"Host: a b"), 400, "host and port"),
        (message(b"Host: a/b"), 400, "host and port"),
        (message(b"Connection: Upgrade", b"Upgrade: h2c"), 400, "one Host header"),
        (message(b"Host: a", b"Transfer-Encoding: gzip, chunked", body=CHUNKS), 501, "gzip"),
        (message(b"Host: a", b"Transfer-Encoding: gzip", b"Transfer-Encoding: chunked", body=CHUNKS), 501, "gzip"),
        (message(b"Host: a", b"Transfer-Encoding: identity"), 501, "identity"),
        (message(b"Host: a", b"Transfer-Encoding: chunked, chunked", body=CHUNKS), 400, ""),
        (message(b"Transfer-Encoding: chunked", start=b"POST / HTTP/1.0", body=CHUNKS), 400, "HTTP/1.0"),
        (message(b"Host: a", b"Content-Length: 1", b"Content-Length: 2", body=b"ab"), 400, "not valid"),
        (message(b"Host: a", b"Content-Length: +1", body=b"a"), 400, "not valid"),
        (message(b"Host: a", b"Name : value"), 400, "not valid"),
        (message(b"Host: a", b"Name: one", b" two"), 400, "not valid"),
        (message(b"Host: a", start=b"GET / HTTP/2.0"), 505, "HTTP/2.0"),
        (message(b"Host: a", b"Name: " + b"a" * 70_000), 431, "headers"),
        (message(b"Host: a", start=b"GET /" + b"a" * 70_000 + b" HTTP/1.1"), 414, "target"),
    ],
    ids=range(18),
)
def test_a_request_that_breaks_the_specification_is_refused_and_its_connection_closed(echo, sent, status, words):
    with connect(echo.http) as (connection, replies):
        connection.sendall(sent)
        got, headers = read_head(replies)
        assert (got, headers[b"connection"]) == (status, b"close")
        assert words in json.loads(replies.read())["error"]


@pytest.mark.parametrize(
    "sent",
    [
        *(message(b"Host:" + host, b"Content-Length: 2", body=b"ok") for host in (b"", b" [::1]:80", b" a_b.c:8 ")),
        b"\r\n" + message(b"Host: a", b"A: 1", b"A: 2", b"Content-Length: 2", body=b"ok"),
        message(b"Content-Length: 2", start=b"POST / HTTP/1.0", body=b"ok"),
        message(b"Host: a", b"Transfer-Encoding: Chunked", body=CHUNKS),
    ],
)
def test_unusual_but_valid_requests_are_answered(echo, sent):
    with connect(echo.http) as (connection, replies):
        connection.sendall(sent)
        assert (read_head(replies)[0], replies.read(2)) == (200, b"ok")


def test_a_trailer_is_no_header_of_the_next_request(echo):
    with connect(echo.http) as (connection, replies):
        connection.sendall(
            2 * message(b"Host: a", b"Transfer-Encoding: chunked", body=b"2\r\nok\r\n0\r\nHost: b\r\n\r\n")
        )
        assert [(read_head(replies)[0], replies.read(2)) for _ in range(2)] == [(200, b"ok")] * 2


def test_only_http_1_1_is_told_to_continue(echo):
    lines = (b"Host: a", b"Expect: 100-continue", b"Content-Length: 2")
    with connect(echo.http) as (old, old_replies), connect(echo.http) as (new, new_replies):
        old.sendall(message(*lines, start=b"POST / HTTP/1.0"))
        new.sendall(message(*lines))
        assert read_head(new_replies) == (100, {})
        old.sendall(b"ok")
        assert (read_head(old_replies)[0], old_replies.read()) == (200, b"ok")


def test_a_stream_to_http_1_0_has_no_chunks_and_ends_with_the_connection(streaming):
    with connect(streaming.http) as (connection, replies):
        connection.sendall(message(b"Connection: keep-alive", start=b"GET /200 HTTP/1.0"))
        assert b"transfer-encoding" not in read_head(replies)[1]
        assert replies.read() == b"onetwo"


@pytest.mark.parametrize("query", [b"", b"?whole"])
@pytest.mark.parametrize("asked", [b"HEAD /200", b"GET /204", b"GET /304"])
def test_a_reply_that_may_have_no_body_is_followed_at_once_by_the_next(streaming, asked, query):
    with connect(streaming.http) as (connection, replies):
        connection.sendall(message(b"Host: a", start=asked + query + b" HTTP/1.1"))
        connection.sendall(message(b"Host: a", b"Connection: close", start=b"GET /201 HTTP/1.1"))
        status, headers = read_head(replies)
        assert status == int(asked[-3:])
        assert status == 200 or not headers.keys() & {b"content-length", b"transfer-encoding"}
        assert (read_head(replies)[0], replies.read()) == (201, b"3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n")


def test_a_refused_head_request_gets_no_body(echo):
    with connect(echo.http) as (connection, replies):
        connection.sendall(message(start=b"HEAD / HTTP/1.1"))
        assert (read_head(replies)[0], replies.read()) == (400, b"")


@pytest.mark.parametrize(
    ("accept", "streams"),
    [
        (b"text/event-stream", True),
        (b"Text/Event-Stream; charset=utf-8 ", True),
        (b"text/event-stream, application/json", True),
        (b"application/json;q=0.5, text/event-stream", True),
        (b"*/*, text/event-stream", True),
        (b"text/html, text/event-stream;q=0.1", True),
        (b"application/json, text/event-stream", False),
        (b"text/event-stream;q=0.5, */*", False),
        (b"text/event-stream;q=0", False),
        (b"*/*", False),
        (b"", False),
    ],
)
def test_events_are_sent_to_a_client_that_prefers_them(accept, streams):
    assert prefers_events(accept) is streams
