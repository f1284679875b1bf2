"""A server whose front and one worker count their bytecodes."""

import json
import os
import signal
import tempfile
import time
import urllib.request
import uuid
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import v2serve

from .clients import GrpcClient, RestClient

HERE = Path(__file__).parent
PROTOCOLS = ("json", "binary", "grpc")
ROUNDS = 4


@contextmanager
def counted_server(handler=HERE / "handler.py"):
    """Yields a function from a protocol and a number of clients to each process's bytecodes for one request."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.symlink(HERE / "sitecustomize.py", Path(folder, "sitecustomize.py"))
        with patch.dict(os.environ, PYTHONPATH=folder, BYTECODES_FOLDER=folder):
            server = stack.enter_context(v2serve.serve(handler, name="model", flags=["--workers=1"]))
        with urllib.request.urlopen(f"{server.url}/models/model") as reply:
            worker = json.load(reply)[0]["workers"][0]["pid"]
        pids = {"front": server.pid, "worker": worker}
        yield lambda protocol, clients: _count(server, pids, Path(folder), protocol, clients)


def _count(server, pids, folder, protocol, count):
    port = int((server.grpc_address if protocol == "grpc" else server.url).rpartition(":")[2])
    with ExitStack() as stack:
        clients = [
            GrpcClient(port) if protocol == "grpc" else RestClient(port, protocol == "binary") for _ in range(count)
        ]
        for client in clients:
            stack.enter_context(closing(client))
        for _ in range(3):
            _round(clients, server.pid)
        _signal(pids, signal.SIGUSR1, folder, "started")
        for _ in range(ROUNDS):
            _round(clients, server.pid)
        written = _signal(pids, signal.SIGUSR2, folder, "json")
    return {
        role: Counter({name: total / (ROUNDS * count) for name, total in json.loads(text).items()})
        for role, text in written.items()
    }


def _round(clients, front):
    """Each request has its own id and values. The front is stopped while they are sent, so they make one batch."""
    requests = [(str(uuid.uuid4()), np.random.default_rng().random((1, 256), np.float32)) for _ in clients]
    os.kill(front, signal.SIGSTOP)
    try:
        for client, request in zip(clients, requests, strict=True):
            client.send(*request)
    finally:
        os.kill(front, signal.SIGCONT)
    for client, (request_id, row) in zip(clients, requests, strict=True):
        answered_id, values = client.read()
        assert answered_id == request_id and np.array_equal(values, 2 * row[0, :10])


def _signal(pids, number, folder, suffix):
    """Returns what each process wrote in answer."""
    written = {}
    for role, pid in pids.items():
        os.kill(pid, number)
        file, give_up = folder / f"{pid}.{suffix}", time.monotonic() + 60
        while not file.exists():
            assert time.monotonic() < give_up
            time.sleep(0.02)
        written[role] = file.read_text()
        file.unlink()
    return written
