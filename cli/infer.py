"""`v2serve infer`."""

import http.client
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from v2serve.envelopes import Tensor, V2Error
from v2serve.envelopes.client import readable
from v2serve.envelopes.codecs.json_writer import dumps
from v2serve.envelopes.codecs.torchserve.plain import text_role
from v2serve.envelopes.codecs.v2.rest import decode_reply, encode_tensor
from v2serve.envelopes.datatypes import widen
from v2serve.envelopes.errors import Kind
from v2serve.envelopes.messages import JSON_LENGTH_HEADER, ROWS_PARAMETER

from .remote import Remote, calls_server, model_path
from .typed_requests import INPUTS_HELP, typed_request

_EVENTS = "text/event-stream"


@calls_server
def infer(
    server: Remote,
    model: Annotated[str, Argument(help="The model's name.")],
    inputs: Annotated[list[str], Argument(help=INPUTS_HELP)],
    param: Annotated[list[str] | None, Option("--param", "-p", help="A request parameter, as NAME=VALUE.")] = None,
    output: Annotated[list[str] | None, Option("--output", "-o", help="Ask only for this output.")] = None,
    version: Annotated[str | None, Option(help="The version to call.  [default: the default one]")] = None,
    sequence_id: Annotated[str | None, Option(help="The session, for a model that keeps sessions.")] = None,
    sequence_start: Annotated[bool, Option("--sequence-start", help="This request begins the session.")] = False,
    sequence_end: Annotated[bool, Option("--sequence-end", help="This request ends the session.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the outputs as JSON, in full.")] = False,
) -> None:
    """Send one request, and print its outputs. A stream is printed as it comes, unless with --json."""
    path = model_path(model, version)
    marks = {"sequence_id": sequence_id, "sequence_start": sequence_start, "sequence_end": sequence_end}
    param = [*(param or []), *(f"{name}={json.dumps(value)}" for name, value in marks.items() if value)]
    body, headers = typed_request(inputs, param, output or (), lambda: server.ask(path)["inputs"])
    with server.reply(f"{path}/infer", body, headers | ({} if as_json else {"Accept": _EVENTS})) as reply:
        if reply.getheader("Content-Type", "").startswith(_EVENTS):
            _print_stream(reply)
            return
        outputs, reply_parameters = decode_reply(reply.read(), reply.getheader(JSON_LENGTH_HEADER))
    if as_json:
        document = {"outputs": [encode_tensor(tensor, None) for tensor in outputs.values()]}
        print(dumps({**document, "parameters": reply_parameters} if reply_parameters else document).decode())
    else:
        _print(outputs, reply_parameters)


def _print_stream(reply: http.client.HTTPResponse) -> None:
    """Prints a single row's text as it arrives, and then the last chunk's other outputs. Other chunks print whole."""
    rest = None
    try:
        for event in _events(reply):
            outputs, parameters = decode_reply(event, None)
            name = text_role([{"name": name, "datatype": outputs[name].datatype} for name in outputs], "text")
            if name and outputs[name].data.size == 1 and ROWS_PARAMETER not in parameters:
                print(outputs.pop(name).data.item().decode(), end="", flush=True)
                rest = outputs, parameters
            else:
                _print(outputs, parameters)
                sys.stdout.flush()
    finally:
        if rest:
            print()
    if rest:
        _print(*rest)


def _events(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    unread = b""
    while piece := reply.read1():  # Reading by lines would mistake a broken connection for the end.
        *events, unread = (unread + piece).split(b"\n\n")
        for event in events:
            if event.startswith(b'data: {"error"'):
                raise V2Error(Kind.INTERNAL, f"the stream failed: {json.loads(event[6:])['error']}")
            yield event.removeprefix(b"data: ")


def _print(outputs: dict[str, Tensor], reply_parameters: dict[str, Any]) -> None:
    for tensor in outputs.values():
        # numpy's own format would write every number with an exponent, once one of them is small.
        with np.printoptions(formatter={"float_kind": "{:.6g}".format}, linewidth=100, threshold=200):
            text = np.array2string(widen(readable(tensor)), separator=", ")
        print(f"{tensor.name}  {tensor.datatype} {list(tensor.shape)}\n  " + text.replace("\n", "\n  "))
    for name, value in reply_parameters.items():
        print(f"{name} = {json.dumps(value)}")
