"""Counts each request's number down to 0, a step at a time, for `continuousBatching`.

In a sequence, "stop" ends that sequence's open countdown, and "end" the sequence itself.
"""

import time
from functools import partial

left = {}
stopped = set()


def is_last(request_id, result):
    if request_id not in left:
        return None  # the reply is not a stream
    if left[request_id] > 0:
        return False
    del left[request_id]
    return True


def step(context, index, row):
    request_id, name = context.get_request_id(index), context.get_sequence_id(index)
    if request_id in left:
        assert not row, "only a request's first step has its body"
        left[request_id] = 0 if name in stopped else left[request_id] - 1
        stopped.discard(name)
        return f"{left[request_id]} "
    word = bytes(row.get("data") or row.get("body")).decode()
    if word.isdecimal():
        left[request_id] = int(word)
    elif word == "stop":
        stopped.add(name)
    elif word == "end":
        context.set_response_header(index, context.header_key_sequence_end, name)
    else:
        raise ValueError(word)
    return f"{word} "


def handle(data, context):
    if data is None:
        return None
    time.sleep(0.005)
    results = [step(context, index, row) for index, row in enumerate(data)]
    context.stopping_criteria = [partial(is_last, request_id) for request_id in context.request_ids.values()]
    return results
