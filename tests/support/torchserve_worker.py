"""Calls an envelope as TorchServe's worker does, with TorchServe's own context and reply encoder."""

import json

from ts.context import Context, RequestProcessor
from ts.protocol.otf_message_handler import create_predict_response

from support.bodies import Answer
from v2serve.envelopes import KServeV2Envelope


def make_context(settings=None, model_dir="."):
    manifest = {"model": {"modelName": "archived", "modelVersion": "1.0"}}
    return Context("model", str(model_dir), manifest, 32, None, "0.12.0", model_yaml_config=settings or {})


def run_batch(handle, bodies, headers=None, context=None):
    context = context or make_context()
    headers = headers or [{}] * len(bodies)
    context.request_processor = [RequestProcessor({**fields, "body": {"content-type": ""}}) for fields in headers]
    context.request_ids = {index: f"ts-{index}" for index in range(len(bodies))}
    rows = [{"body": bytearray(json.dumps(body).encode() if isinstance(body, dict) else body)} for body in bodies]
    replies = handle(rows, context)
    create_predict_response(replies, context.request_ids, "ok", 200, context)
    assert all(type(reply) is bytes for reply in replies)
    return [
        Answer(
            context.get_response_status(i)[0], {k.lower(): v for k, v in context.get_response_headers(i).items()}, reply
        )
        for i, reply in enumerate(replies)
    ]


class Loaded:
    """A handler behind the envelope."""

    def __init__(self, handler_class, /, **settings):
        self.handler = handler_class()
        self.context = make_context(settings)
        self.handler.initialize(self.context)
        self.envelope = KServeV2Envelope(self.handler.handle)

    def __call__(self, *bodies, headers=None):
        return run_batch(self.envelope.handle, bodies, headers, self.context)
