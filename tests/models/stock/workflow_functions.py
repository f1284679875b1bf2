"""The functions of the test workflows, which are shaped like TorchServe's examples."""

import base64
import time
from pathlib import Path


def encode(data, context):
    return data and [base64.b64encode(row.get("data") or row.get("body")).decode() for row in data]


def describe(data, context):
    """Says what each node was given, and in what type."""
    if data is None:
        return None
    row = {name: [type(value).__name__, str(value)] for name, value in sorted(data[0].items())}
    return [{"row": row, "tenant": context.get_request_header(0, "X-Tenant")}]


first = left = right = describe


def unreliable(data, context):
    """The body names a file that counts the attempts, and says what to do at each."""
    if data is None:
        return None
    counter, plan = data[0]["body"]["counter"], data[0]["body"]["plan"]
    with open(counter, "a") as file:
        file.write(".")
    act = plan[min(len(plan), len(Path(counter).read_text())) - 1]
    if act == "raise":
        raise ValueError("a secret")
    if act == "status":
        context.set_response_status(418, "teapot", 0)
    if act == "slow":
        time.sleep(1.6)
    return [act]


def shout(data, context):
    return data and [data[0]["body"].decode().upper()]
