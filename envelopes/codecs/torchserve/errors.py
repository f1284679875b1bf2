"""Errors, and JSON, in TorchServe's form."""

import json
from typing import Any

from v2serve.envelopes.errors import Kind, StatusError, V2Error, http_status
from v2serve.envelopes.messages import Reply

_TYPES = {400: "BadRequest", 404: "ModelNotFound", 413: "BadRequest", 503: "ServiceUnavailable", 504: "RequestTimeout"}
_TYPES |= {401: "InvalidKey", 403: "MethodNotAllowed"}


class TorchServeError(StatusError):
    """`type` is the name of TorchServe's exception, without its "Exception"."""

    def __init__(self, status: int, type: str, message: str) -> None:
        super().__init__(Kind.from_http(status), message)
        self.status = status
        self.type = type


def as_java_writes(document: Any) -> bytes:
    return json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def refuse(error: V2Error) -> Reply:
    status = http_status(error)
    kind = error.type if isinstance(error, TorchServeError) else _TYPES.get(status, "InternalServer")
    body = as_java_writes({"code": status, "type": f"{kind}Exception", "message": error.message})
    return Reply(status, body, head=("", {"content-type": "application/json"}), is_refusal=True)
