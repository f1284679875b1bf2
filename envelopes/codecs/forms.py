"""The fields of a multipart or urlencoded body."""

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
    if body.count(b"&") >= (most := active_limits.get().tensors):
        raise _too_many_fields(most)
    text = b"&".join(field for field in body.split(b"&") if b"=" in field).decode("latin-1")
    fields = parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    return {name.encode("latin-1").decode(errors="replace"): Part(value.encode("latin-1")) for name, value in fields}


def read_multipart(body: bytes, content_type: str) -> dict[str, Part]:
    return dict(list_multipart(body, content_type))


def list_multipart(body: bytes, content_type: str) -> list[tuple[str, Part]]:
    """With each of a repeated name's parts."""
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidRequest("the multipart body's Content-Type names no boundary")
    if body.count(b"--" + boundary) > (most := active_limits.get().tensors) + 1:
        raise _too_many_fields(most)
    parts: list[tuple[list[list[bytes]], bytearray]] = []
    ends = []

    def add_to_header(side: int) -> Any:
        return lambda data, start, end: parts[-1][0][-1].__setitem__(side, parts[-1][0][-1][side] + data[start:end])

    callbacks: Any = {
        "on_part_begin": lambda: parts.append(([], bytearray())),
        "on_header_begin": lambda: parts[-1][0].append([b"", b""]),
        "on_header_field": add_to_header(0),
        "on_header_value": add_to_header(1),
        "on_part_data": lambda data, start, end: parts[-1][1].extend(memoryview(data)[start:end]),
        "on_end": lambda: ends.append(True),
    }
    try:
        MultipartParser(boundary, callbacks).write(body[max(0, body.find(b"--" + boundary)) :])  # less its preamble
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None
    if not ends:
        raise InvalidRequest("the multipart body is malformed: it has no closing boundary")
    return [_field({name.lower(): value for name, value in headers}, bytes(data)) for headers, data in parts]


def _field(headers: dict[bytes, bytes], data: bytes) -> tuple[str, Part]:
    """Only a file has a type."""
    _, options = parse_options_header(headers.get(b"content-disposition", b""))
    if b"name" not in options:
        raise InvalidRequest("the multipart body is malformed: a part has no name in its Content-Disposition")
    kind = headers.get(b"content-type", b"application/octet-stream").partition(b";")[0].strip().decode("latin-1")
    return options[b"name"].decode(errors="replace"), Part(data, kind if b"filename" in options else "")


def _too_many_fields(most: int) -> InvalidRequest:
    return InvalidRequest(f"the form has more than the limit of {most} fields (--max-request-tensors)")
