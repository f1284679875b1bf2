"""Messages on a socket."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.codecs.openai import common as openai
from v2serve.envelopes.codecs.torchserve import errors as torchserve
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.messages import Reply
from v2serve.server.ipc.frames import FrameReader, frame
from v2serve.server.ipc.messages import NO_BODY, Cancel, Done, Failed, Submit


def submit(body):
    return Submit(7, "rest", {"a": "b"}, 3, 1.5, "id", False, False, body)


def crossed(message):
    (received,) = FrameReader().feed(bytes(frame([message])))
    return received


@given(st.lists(st.tuples(st.lists(st.binary(max_size=40), max_size=3), st.binary()), max_size=5), st.integers(1, 200))
def test_messages_come_out_whole_however_the_bytes_are_cut(frames, step):
    wire, expected = b"", []
    for bodies, attachment in frames:
        messages = [Cancel(1), *(Done(number, 200, body) for number, body in enumerate(bodies))]
        wire += frame([*messages, submit(NO_BODY)], len(attachment)) + attachment
        expected += [*messages, submit(memoryview(attachment))]
    reader = FrameReader()
    pieces = [wire[start : start + step] for start in range(0, len(wire), step)]
    assert [message for piece in pieces for message in reader.feed(piece)] == expected


def test_a_lone_surrogate_is_escaped_and_the_rest_of_the_frame_is_kept():
    sent = [Done(1, 200, b"\xff", head=("", {"name": "a\ud800"})), submit(memoryview(b"abc"))]
    assert FrameReader().feed(bytes(frame(sent))) == [Done(1, 200, b"\xff", head=("", {"name": "a\\ud800"})), sent[1]]


@pytest.mark.parametrize("refuse", [Reply.of_error, openai.refuse, torchserve.refuse])
@pytest.mark.parametrize(
    "error",
    [
        *(V2Error(kind, "why") for kind in Kind),
        BadField("top_n", "why"),
        torchserve.TorchServeError(507, "InternalServer", "why"),
        torchserve.TorchServeError(418, "BadRequest", "why"),
    ],
)
def test_an_error_is_worded_in_the_front_as_it_would_be_in_the_worker(error, refuse):
    assert refuse(crossed(Failed.of(1, error)).error()) == refuse(error)


def test_an_attribute_of_a_handlers_error_is_not_taken_for_its_status():
    class Upstream(InvalidRequest):
        status = "down"

    assert crossed(Failed.of(1, Upstream("why"))) == Failed(1, 400, "why")
