"""The buffered reader, under TorchServe's own parser of its worker protocol."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from ts.protocol import otf_message_handler as protocol

from v2serve.envelopes.stock.server import read_with_buffer

END = struct.pack("!i", -1)


def window(bodies):
    def fields(*values):
        return b"".join(struct.pack("!i", len(value)) + value for value in values)

    requests = (fields(b"id", b"Name", b"") + END + fields(b"body", b"", body) + END for body in bodies)
    return b"I" + b"".join(requests) + END


@pytest.mark.parametrize("last", [b"", window([b"cut short"])[:-12]], ids=["between windows", "within one"])
def test_windows_are_read_whole_and_the_worker_exits_when_java_goes(monkeypatch, last):
    stock = protocol._retrieve_buffer
    monkeypatch.setattr(protocol, "_retrieve_buffer", stock)  # to be put back
    read_with_buffer()
    assert protocol._retrieve_buffer is not stock
    windows = [[b"small", b"", bytes(range(256)) * 10_000], [b"next"]]
    java, worker = socket.socketpair()

    def send():
        with java:
            java.sendall(b"".join(map(window, windows)) + last)

    with worker, ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        for bodies in windows:
            _, requests = protocol.retrieve_msg(worker)
            assert [request["parameters"][0]["value"] for request in requests] == bodies
        with pytest.raises(SystemExit):
            protocol.retrieve_msg(worker)
