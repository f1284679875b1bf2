"""V2 REST cases with their right answers, for the models `echo` and `words`."""

import gzip
import json
import zlib

import numpy as np

from support import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/data/wire_cases.jsonl").read_text().splitlines()]


def encode_case(case):
    body = case["body"].encode()
    headers = dict(case.get("headers", {"Content-Type": "application/json"}))
    if "tail" in case:
        headers = {"Inference-Header-Content-Length": str(len(body))}
        body += bytes.fromhex(case["tail"])
    if "compress" in case:
        headers["Content-Encoding"] = case["compress"]
        body = {"gzip": gzip, "deflate": zlib}[case["compress"]].compress(body)
    return body, headers


def check_case(case, answer):
    assert answer.status == case.get("status", 200), answer.body
    if answer.status != 200:
        assert answer.error
        assert all(word in answer.error for word in case["mentions"])
        return
    assert answer.json.get("id") == case.get("id")
    split = int(answer.headers.get("inference-header-content-length", len(answer.body)))
    assert answer.body[split:].hex() == case.get("reply_tail", "")
    got = {
        name: [o["datatype"], o["shape"], stored(o["datatype"], o.get("data", []))]
        for name, o in answer.outputs.items()
    }
    assert got == {name: [kind, shape, stored(kind, data)] for name, (kind, shape, data) in case["outputs"].items()}


def stored(datatype, data):
    """Rounds floats as the datatype stores them, so that 0.1 equals 0.10000000149."""
    dtype = {"FP16": np.float16, "FP32": np.float32}.get(datatype)
    return [value if dtype is None or isinstance(value, str) else float(dtype(value)) for value in data]
