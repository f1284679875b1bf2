"""A `handle` function for stock TorchServe. It tells what it was given, or does what X-Do or the field `do` says."""

import logging
import os
import time
from pathlib import Path

import torch
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.metrics.dimension import Dimension
from ts.utils.util import PredictionException

RESULTS = {
    "bytes": b"\xff\x00raw",
    "text": "caf\u00e9\n",
    "empty": "",
    "none": None,
    "number": 0.5,
    "nested": {"label": None, "\u00e9": [[1, 2], [3]], "nan": float("nan")},
    "tensor": torch.arange(3),
    "unsendable": {1},
}
FAILURES = {
    "raise": ValueError("secret"),
    "memory": MemoryError(),
    "cuda": RuntimeError("CUDA out of memory"),
    "refuse": PredictionException("not this one", 422),
    "large": PredictionException("too large", 413),
}
SEEN = ("Content-Type", "explain", "url_path", "X-Tenant", "x-tenant", "Authorization")


def handle(data, context):
    if data is None:
        logging.getLogger(__name__).info("probe is loading")
        assert not Path(context.system_properties["model_dir"], "broken").exists()
        return None
    orders = [context.get_request_header(i, "X-Do") or field(row, "do") for i, row in enumerate(data)]
    if "no list" in orders or "too many" in orders:
        return "text" if "no list" in orders else [0] * (len(data) + 1)
    streams = {index: context.request_ids[index] for index, order in enumerate(orders) if "stream" in (order or "")}
    for step in range(3 * bool(streams)):
        chunks = [f"{context.get_request_header(index, 'X-Tenant')}{step} " for index in range(len(data))]
        send_intermediate_predict_response(chunks, streams, "part", 200, context)
        time.sleep(0.05)
    return [
        answer(row, order, index, len(data), context)
        for index, (row, order) in enumerate(zip(data, orders, strict=True))
    ]


def field(row, name):
    return row[name].decode() if isinstance(row, dict) and name in row else None


def answer(row, order, index, rows, context):
    if order in FAILURES or order == "stream, then raise":
        raise FAILURES.get(order, FAILURES["raise"])
    if order == "headers":
        context.set_response_status(201, "Made it", index)
        context.set_response_content_type(index, "image/png")
        context.set_response_header(index, "X-Own", "1")
    elif order == "status":
        context.set_response_status(418, "No coffee", index)
    elif order == "metrics":
        context.metrics.add_counter(
            "Rows", 2, dimensions=[Dimension("Tenant", context.get_request_header(index, "X-Tenant"))]
        )
        context.metrics.add_time("Wait", 7.5)
        context.metrics.add_size("Unlisted", 3)
    elif order == "many metrics":
        for number in range(3000):
            context.metrics.add_counter("Rows", 1, dimensions=[Dimension("Tenant", str(number))])
    elif order == "die for good":
        Path(context.system_properties["model_dir"], "broken").touch()
        os._exit(1)
    elif order == "slow":
        time.sleep(0.05)
    if context.get_request_header(index, "describe") == "True":
        return {"author": "probe"}
    facts = {
        "id": context.request_ids[index],
        "batch": rows,
        "row": repr(sorted(row.items())) if order == "row" else None,
        "stream": "end",
        "slow": os.getpid(),
    }
    if order in (known := RESULTS | facts):
        return known[order]
    if not isinstance(row, dict):
        return {"row": row}
    headers = context.get_all_request_header(index)
    fields = {name: [repr(value), headers.get(name)] for name, value in sorted(row.items())}
    return {
        "version": context.manifest["model"]["modelVersion"],
        "row": fields,
        **{name: headers.get(name) for name in SEEN},
    }
