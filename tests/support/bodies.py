"""Requests and replies, written and read with the standard library and numpy, apart from the code under test."""

import json
import struct
from dataclasses import dataclass

import numpy as np

DATATYPES = {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


def tensor(name, values, datatype=None, **more):
    array = np.asarray(values)
    datatype = datatype or (
        "BYTES" if array.dtype.kind in "UO" else DATATYPES.get(array.dtype.name, array.dtype.name.upper())
    )
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.reshape(-1).tolist(), **more}


def body(*inputs, id=None, outputs=(), **parameters):
    return {"id": id, "inputs": list(inputs), "parameters": parameters, "outputs": [{"name": name} for name in outputs]}


def multipart(*parts):
    """Each part is a name, its bytes and, if it is a file, its type. Returns the body and its headers."""
    lines = []
    for name, data, *kind in parts:
        file = f'; filename="f"\r\nContent-Type: {kind[0]}' if kind else ""
        lines.append(f'--XbX\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'.encode() + data + b"\r\n")
    return b"".join([*lines, b"--XbX--\r\n"]), {"Content-Type": "multipart/form-data; boundary=XbX"}


def pack_bytes(elements):
    return b"".join(struct.pack("<I", len(element)) + element for element in elements)


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes
    phrase: str = ""

    @property
    def json(self):
        length = int(self.headers.get("inference-header-content-length", len(self.body)))
        return json.loads(self.body[:length], parse_constant=_not_json)

    @property
    def error(self):
        assert self.status >= 400, self.body[:300]
        return self.json["error"]

    @property
    def outputs(self):
        assert self.status == 200, self.body[:300]
        return {output["name"]: output for output in self.json["outputs"]}

    def __getitem__(self, name):
        output = self.outputs[name]
        kind = output["datatype"]
        dtype = object if kind == "BYTES" else float if "F" in kind else kind.lower()
        return np.array(output["data"], dtype).reshape(output["shape"])


def _not_json(token):
    raise ValueError(f"a bare {token} is not JSON")
