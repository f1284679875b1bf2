"""An embedded worker's process: loads an archive as TorchServe would, then answers windows until the front goes."""

import gc
import importlib
import json
import socket
import traceback
import uuid
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from ts.context import RequestProcessor

from v2serve.archives.context import make_context
from v2serve.archives.entry_module import ENTRY_MODULE
from v2serve.common.shared_memory import Reader
from v2serve.envelopes.messages import DESCRIBE_HEADER, Reply
from v2serve.envelopes.stats import WindowStats

from .frames import frame, receive
from .own_core import OwnCore


def serve(
    connection: socket.socket, shared: int | None, folder: Path, window: int, gpu_ids: list[int | None], index: int
) -> None:
    """`gpu_ids` has an entry for each of the model's workers, of which this is number `index`.

    The first frame holds the model's metadata, or as text the reason why it did not load.
    """
    connection.setblocking(True)
    slots = None if shared is None else Reader(shared)
    context = make_context(folder, gpu_ids[index], window)
    try:
        handle = importlib.import_module(ENTRY_MODULE).handle
        handle(None, context)
    except Exception as error:
        traceback.print_exc()  # first, as the front ends a worker that has failed
        connection.sendall(b"".join(frame(str(error), [])))
        raise SystemExit(1) from None
    (description,), _ = handle.envelope.answer([b""], [{DESCRIBE_HEADER: "true"}], context)
    metadata = json.loads(description.body)
    gc.collect()
    gc.freeze()  # else each full collection walks all of the model's objects, in the middle of some request
    connection.sendall(b"".join(frame(metadata, [])))

    own_core = OwnCore(index, gpu_ids.count(None))

    def answer_next(pinned: bool) -> tuple[list[Reply], WindowStats]:
        """A function of its own, so that no view of the window outlives it."""
        with own_core.waiting() if pinned else nullcontext():
            requests, inline = receive(connection)
        bodies, headers, start = [], [], 0
        for slot, size, own in requests:
            bodies.append(
                slots.read(slot, size) if slots and slot is not None else inline[start : (start := start + size)]
            )
            headers.append(own)
        if metadata.get("reads_headers"):
            headers = _show_to_handler(headers, context)
        return handle.envelope.answer(bodies, headers, context)  # type: ignore[no-any-return]

    replies: list[Reply] = []
    with suppress(EOFError, ConnectionError):
        while True:
            # After a lone request any core will do. After a full window the next is ready, and pinning only costs.
            replies, stats = answer_next(pinned=1 < len(replies) < window)
            outline = [(reply.status, reply.json_length, len(reply.body)) for reply in replies]
            head = (outline, stats.seconds, stats.forwards, slots.done_with() if slots else ())
            connection.sendall(b"".join(frame(head, [reply.body for reply in replies])))


def _show_to_handler(headers: list[dict[str, str]], context: Any) -> list[dict[str, str]]:
    """Fills the context as TorchServe does. Returns the headers in lower case, for the envelope."""
    context.request_processor = [RequestProcessor(own) for own in headers]
    context.request_ids = context.metrics.request_ids = {index: str(uuid.uuid4()) for index in range(len(headers))}
    return [{name.lower(): value for name, value in own.items()} for own in headers]
