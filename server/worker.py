"""An embedded worker's process: loads an archive as TorchServe would, then answers windows until the front goes."""

import gc
import importlib
import json
import socket
import sys
import uuid
from pathlib import Path
from typing import Any

from ts.context import RequestProcessor

from v2serve.archives.context import make_context
from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.envelopes.messages import DESCRIBE_HEADER

from .frames import frame, receive
from .process import configure_logging, keep_freed_memory


def serve(connection: socket.socket, folder: Path, gpu_id: int | None, window: int) -> None:
    sys.path.insert(0, str(folder))
    context = make_context(folder, gpu_id, window)
    handle = importlib.import_module(ENTRY_MODULE).handle
    handle(None, context)
    answer = handle.envelope.answer
    (description,), _ = answer([b""], [{DESCRIBE_HEADER: "true"}], context)
    metadata = json.loads(description.body)
    gc.collect()
    gc.freeze()  # else each full collection walks all of torch's objects, in the middle of some request
    connection.sendall(b"".join(frame(metadata, [])))

    while True:
        try:
            requests, view = receive(connection)
        except (EOFError, ConnectionError):
            return
        bodies = []
        start = 0
        for size, _ in requests:
            bodies.append(view[start : (start := start + size)])
        headers = [own for _, own in requests]
        if metadata.get("reads_headers"):
            headers = _show_to_handler(headers, context)
        replies, stats = answer(bodies, headers, context)
        head = (
            [(reply.status, reply.json_length, len(reply.body)) for reply in replies],
            stats.seconds,
            stats.forwards,
        )
        connection.sendall(b"".join(frame(head, [reply.body for reply in replies])))


def _show_to_handler(headers: list[dict[str, str]], context: Any) -> list[dict[str, str]]:
    """Fills the context as TorchServe does. Returns the headers in lower case, for the envelope."""
    context.request_processor = [RequestProcessor(own) for own in headers]
    context.request_ids = context.metrics.request_ids = {index: str(uuid.uuid4()) for index in range(len(headers))}
    return [{name.lower(): value for name, value in own.items()} for own in headers]


def main(descriptor: str, folder: str, gpu_id: str, window: str) -> None:
    configure_logging()
    keep_freed_memory()
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    connection.setblocking(True)
    serve(connection, Path(folder), json.loads(gpu_id), int(window))


if __name__ == "__main__":
    main(*sys.argv[1:])
