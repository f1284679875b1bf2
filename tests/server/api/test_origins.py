"""Which web origins can be allowed."""

import pytest

from v2serve.server.api.origins import Origins


def test_an_origin_needs_a_scheme():
    with pytest.raises(ValueError, match="expected \\* or an origin"):
        Origins(["app.example"])
