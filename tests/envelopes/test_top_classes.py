"""Triton's classification extension."""

import numpy as np
import pytest

from v2serve.envelopes import InvalidRequest, Tensor
from v2serve.envelopes.classification import classified
from v2serve.envelopes.datatypes import DTYPES


@pytest.mark.parametrize(
    ("datatype", "values", "best"),
    [
        ("UINT8", [0, 255, 7], ["255:1", "7:2", "0:0"]),
        ("INT64", [-(2**63), 2**63 - 1, 0], [f"{2**63 - 1}:1", "0:2", f"{-(2**63)}:0"]),
        ("FP16", [np.nan, -1, 0.5], ["0.500000:2", "-1.000000:1", "nan:0"]),
        ("BF16", [2, 2, 3], ["3.000000:2", "2.000000:0", "2.000000:1"]),
    ],
)
def test_classes_of_each_datatype(datatype, values, best):
    tensor = Tensor("y", datatype, np.array(values, DTYPES[datatype]))
    assert classified(tensor, 5, False, None, True).data.astype(str).tolist() == best


def test_classes_flatten_a_row_and_take_torchserves_labels(tmp_path):
    (tmp_path / "index_to_name.json").write_text('{"0": ["n01", "tench"], "1": "dog", "2": "fox", "3": "cat"}')
    tensor = Tensor("y", "INT32", np.int32([[[5, 1], [2, 9]]]))
    assert classified(tensor, 3, True, str(tmp_path), True).data.tolist() == [[b"9:3:cat", b"5:0:tench", b"2:2:fox"]]
    assert classified(Tensor("y", "INT32", np.zeros((0, 4), np.int32)), 2, True, None, True).shape == (0, 2)
    with pytest.raises(InvalidRequest, match="needs numbers"):
        classified(Tensor("y", "BYTES", np.array([b"a"], object)), 1, False, None, True)
