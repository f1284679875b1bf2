"""The order of a model's versions, which decides the default one."""

from itertools import permutations

import pytest

from v2serve.archives.reader import version_order


@pytest.mark.parametrize(
    "ascending",
    [
        "1.9 1.10 2.0.dev1 2.0a1 2.0-beta.2 2.0-rc1 2.0-RC2 2.0rc10 2.0-SNAPSHOT 2.0 2.0.post1 2.0.1 10",
        "1 1.0 v1.5 V2-rc1 v2 3 v10",
        "1.9 2.0-rc1-gpu 2.0-rc1 2.0-base 2.0-M2 2.0-M10 2.0 2.0-1 2.1-SNAPSHOT",
        "2023-12-31 2024-01 2024-01-15 2024-9-30 2024-10-01-rc1 2024-10-01 2024-10-01-2 2024.11.01",
        "1_9 1_10 2_0_rc1 2_0",
        "blue build-9 build-10-rc1 build-10 latest 0.1",
        f"é 1.0-² 1.0 {'9' * 5000}",
    ],
    ids=lambda text: text[:20],
)
def test_each_version_is_above_those_before_it(ascending):
    for (i, first), (j, second) in permutations(enumerate(ascending.split()), 2):
        assert (version_order(first) < version_order(second)) == (i < j), (first, second)
