"""What a worker must do for itself to be safe under a stock TorchServe."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from v2serve.envelopes.envelope import TORCHSERVE_MAX_RESPONSE_BYTES

_STOCK_ENVELOPES = ("kservev2", "kserve", "json", "body")


def stand_aside() -> None:
    """Takes TorchServe's own decoding out of this worker. Other models have their own workers, and keep it."""
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"  # read at each request
    for envelope in _STOCK_ENVELOPES:
        # The loader imports a `service_envelope` after the handler, and takes the first class defined in it.
        name = f"ts.torch_handler.request_envelope.{envelope}"
        sys.modules[name] = module = ModuleType(name)
        vars(module)["PassThrough"] = type("PassThrough", (), {"__init__": _keep_handle, "__module__": name})


def max_response_bytes() -> int:
    """A larger reply kills the worker, and the context does not say the limit: read it where the server did."""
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
