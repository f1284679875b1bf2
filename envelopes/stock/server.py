"""What a worker must do for itself to be safe, and quick, under a stock TorchServe."""

import os
import re
import socket
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from v2serve.envelopes.envelope import TORCHSERVE_MAX_RESPONSE_BYTES

_STOCK_ENVELOPES = ("kservev2", "kserve", "json", "body")


def disable_stock_envelopes() -> None:
    """Takes TorchServe's own decoding out of this worker. Other models have their own workers, and keep it."""
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"  # read at each request
    for envelope in _STOCK_ENVELOPES:
        # The loader imports a `service_envelope` after the handler, and takes the first class defined in it.
        name = f"ts.torch_handler.request_envelope.{envelope}"
        sys.modules[name] = module = ModuleType(name)
        vars(module)["PassThrough"] = type("PassThrough", (), {"__init__": _keep_handle, "__module__": name})


def read_with_buffer() -> None:
    """TorchServe's worker asks the kernel for each field of a request, and copies a large body several times over."""
    protocol = sys.modules.get("ts.protocol.otf_message_handler")
    if protocol is None or not hasattr(protocol, "_retrieve_buffer"):
        return
    stock = protocol._retrieve_buffer
    reader_of = lru_cache(1)(lambda connection: connection.makefile("rb"))

    def retrieve(connection: socket.socket, length: int) -> Any:
        data = reader_of(connection).read(max(length, 0))
        # A read is short only at the end of the stream, which TorchServe's own function handles.
        return data if len(data) >= length else stock(connection, length)

    vars(protocol)["_retrieve_buffer"] = retrieve


def max_response_bytes() -> int:
    """A larger reply kills the worker. The context does not say the limit, so this reads the server's own file."""
    try:
        import psutil  # TorchServe depends on it
    except ImportError:
        return TORCHSERVE_MAX_RESPONSE_BYTES
    try:
        server = psutil.Process().parent()
        assert server is not None
        arguments = server.cmdline()
        named = arguments[arguments.index("-f") + 1] if "-f" in arguments[:-1] else "config.properties"
        properties = Path(server.cwd(), os.environ.get("TS_CONFIG_FILE", named)).read_text(encoding="latin-1")
    except (OSError, psutil.Error):
        return TORCHSERVE_MAX_RESPONSE_BYTES
    size = _property(properties, "max_response_size")
    if _property(properties, "enable_envvars_config").lower() == "true":
        size = os.environ.get("TS_MAX_RESPONSE_SIZE", size)
    return int(size) if size.isdecimal() else TORCHSERVE_MAX_RESPONSE_BYTES


def _keep_handle(self: Any, handle_fn: Callable[[Any, Any], Any]) -> None:
    self.handle = handle_fn


def _property(properties: str, key: str) -> str:
    values = re.findall(rf"^[ \t]*{key}[ \t]*[=: \t][ \t]*(\S+)", properties, re.MULTILINE)
    return str(values[-1]) if values else ""
