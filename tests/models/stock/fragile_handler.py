"""Ends its process if a request's header says so."""

import os


def handle(data, context):
    if data and any(context.get_request_header(index, "Act") == "die" for index in range(len(data))):
        os._exit(3)
    return data and [item["data"] for item in data]
