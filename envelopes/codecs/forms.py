"""The fields of a multipart or urlencoded body."""

from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from v2serve.envelopes.errors import InvalidRequest
from v2serve.envelopes.limits import active_limits

URLENCODED = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"


class Part(NamedTuple):
    data: bytes
    content_type: str = ""


def read_urlencoded(body: bytes) -> dict[str, Part]:
    """As in TorchServe, the last of a repeated name counts, and what has no `=` is no field."""
    _check_field_count(body.count(b"&") + 1)
    text = b"&".join(field for field in body.split(b"&") if b"=" in field).decode("latin-1")
    fields = parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    return {name.encode("latin-1").decode(errors="replace"): Part(value.encode("latin-1")) for name, value in fields}


def read_multipart(body: bytes, content_type: str) -> list[tuple[str, Part]]:
    """The parts in order, each with its name. A name may be repeated."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise InvalidRequest("the multipart body's Content-Type names no boundary")
    _check_field_count(body.count(b"--" + boundary) - 1)
    parts: list[tuple[dict[bytes, bytes], bytes]] = []
    headers: dict[bytes, bytes] = {}
    pending: dict[str, bytearray] = defaultdict(bytearray)
    is_complete = False

    def collect(what: str) -> Any:
        return lambda data, start, end: pending[what].extend(memoryview(data)[start:end])

    def take(what: str) -> bytes:
        return bytes(pending.pop(what, b""))

    def end_part() -> None:
        parts.append((headers.copy(), take("data")))
        headers.clear()

    def end_body() -> None:
        nonlocal is_complete
        is_complete = True

    callbacks: Any = {
        "on_header_field": collect("name"),
        "on_header_value": collect("value"),
        "on_header_end": lambda: headers.update({take("name").lower(): take("value")}),
        "on_part_data": collect("data"),
        "on_part_end": end_part,
        "on_end": end_body,
    }
    preamble = max(0, body.find(b"--" + boundary))
    try:
        MultipartParser(boundary, callbacks).write(body[preamble:])
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None
    if not is_complete:
        raise InvalidRequest("the multipart body is malformed: it has no closing boundary")
    return [_field(*part) for part in parts]


def _field(headers: dict[bytes, bytes], data: bytes) -> tuple[str, Part]:
    """Only a file has a type."""
    _, options = parse_options_header(headers.get(b"content-disposition", b""))
    if b"name" not in options:
        raise InvalidRequest("the multipart body is malformed: a part has no name in its Content-Disposition")
    kind = headers.get(b"content-type", b"application/octet-stream").partition(b";")[0].strip().decode("latin-1")
    return options[b"name"].decode(errors="replace"), Part(data, kind if b"filename" in options else "")


def _check_field_count(count: int) -> None:
    most = active_limits.get().tensors
    if count > most:
        raise InvalidRequest(f"the form has more than the limit of {most} fields (--max-request-tensors)")
