"""The front's look at a request's priority and timeout."""

import json

from hypothesis import given
from hypothesis import strategies as st

from v2serve.envelopes.codecs.v2.scheduling_parameters import peek_parameters
from v2serve.envelopes.limits import RequestLimits

TRICKY = st.sampled_from(["parameters", "priority", '"parameters": {', "}", "{", "\\", '\\"', "é"])
NESTED = st.recursive(
    TRICKY | st.integers(0, 3), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8
)


@given(NESTED, NESTED, st.dictionaries(TRICKY, NESTED))
def test_the_front_finds_the_top_level_parameters(before, after, parameters):
    text = json.dumps({"inputs": before, "parameters": parameters | {"priority": 1}, "outputs": after}).encode()
    assert peek_parameters("rest", text + b'"{', str(len(text)), RequestLimits()) == parameters | {"priority": 1}
    assert peek_parameters("rest", json.dumps({"inputs": before}).encode(), None, RequestLimits()) == {}
    flat = json.dumps({"text": [before], "timeout": 5, "parameters": {"priority": 1}}).encode()
    assert peek_parameters("generate", flat, None, RequestLimits()) == {"timeout": 5, "priority": 1}
