"""Clients whose sending and reading are apart, so that many requests can reach the server at one moment."""

import http.client
import json
import socket
import struct

import h2.connection
import h2.events
import numpy as np

from v2serve.envelopes.codecs.descriptors import SERVICE_NAME, message_class

_LENGTH = "Inference-Header-Content-Length"


def _tensor(row):
    return {"name": "x", "datatype": "FP32", "shape": list(row.shape)}


class RestClient:
    def __init__(self, port, is_binary):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self._is_binary = is_binary

    def send(self, request_id, row):
        if self._is_binary:
            inputs = [{**_tensor(row), "parameters": {"binary_data_size": row.nbytes}}]
            head = json.dumps({"id": request_id, "inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
            body, headers = head + row.tobytes(), {_LENGTH: len(head)}
        else:
            document = {"id": request_id, "inputs": [{**_tensor(row), "data": row.ravel().tolist()}]}
            body, headers = json.dumps(document).encode(), {}
        self._connection.request("POST", "/v2/models/model/infer", body, headers)

    def read(self):
        """The reply's id and values."""
        reply = self._connection.getresponse()
        body = reply.read()
        assert reply.status == 200, body
        length = int(reply.getheader(_LENGTH, len(body)))
        document = json.loads(body[:length])
        values = np.frombuffer(body[length:], np.float32) if self._is_binary else document["outputs"][0]["data"]
        return document["id"], np.array(values, np.float32)

    def close(self):
        self._connection.close()


class GrpcClient:
    def __init__(self, port):
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._h2 = h2.connection.H2Connection()
        self._h2.initiate_connection()

    def send(self, request_id, row):
        request = message_class("ModelInferRequest")(
            model_name="model", id=request_id, inputs=[_tensor(row)], raw_input_contents=[row.tobytes()]
        )
        message, stream = request.SerializeToString(), self._h2.get_next_available_stream_id()
        route = {":method": "POST", ":scheme": "http", ":authority": "here", ":path": f"/{SERVICE_NAME}/ModelInfer"}
        self._h2.send_headers(stream, [*route.items(), ("content-type", "application/grpc"), ("te", "trailers")])
        self._h2.send_data(stream, struct.pack(">BI", 0, len(message)) + message, end_stream=True)
        self._socket.sendall(self._h2.data_to_send())

    def read(self):
        events = []
        while not any(isinstance(event, h2.events.StreamEnded) for event in events):
            received = self._socket.recv(1 << 16)
            assert received, events
            events += self._h2.receive_data(received)
        data = b"".join(event.data for event in events if isinstance(event, h2.events.DataReceived))
        reply = message_class("ModelInferResponse").FromString(data[5:])
        return reply.id, np.frombuffer(reply.raw_output_contents[0], np.float32)

    def close(self):
        self._socket.close()
