"""Checks that a handler in this process treats a request the same alone and in a batch."""

from v2serve.envelopes import V2Error


def alone_and_together(harness, asked, check):
    """Sends each (inputs, parameters) alone and then in one batch, and checks each reply. Returns the forwards."""
    requests = [{"inputs": inputs, "parameters": parameters} for inputs, parameters in asked]
    alone = [harness.infer_batch([request])[0] for request in requests]
    for (inputs, parameters), reply in zip(asked * 2, alone + harness.infer_batch(requests), strict=True):
        if isinstance(reply, V2Error):
            raise reply
        check(inputs, parameters, reply)
    return harness.forwards


def refusal(harness, good, inputs, **parameters):
    """Returns the message for a request that fails between two good ones."""
    before, error, after = harness.infer_batch(
        [{"inputs": good}, {"inputs": inputs, "parameters": parameters}, {"inputs": good}]
    )
    assert [isinstance(reply, V2Error) for reply in (before, error, after)] == [False, True, False], (before, error)
    assert error.kind.http in (400, 413), error
    return error.message


def cut_rows(reply):
    parameters = reply.parameters or {}
    assert parameters.get("truncated", False) == ("truncated_rows" in parameters)
    return [int(row) for row in parameters.get("truncated_rows", "").split(",") if row]
