"""A label file names each class rightly, or is refused."""

import json

import numpy as np
import pytest

from v2serve.envelopes import Tensor, V2Error
from v2serve.envelopes.classification import classified
from v2serve.envelopes.labels import check_labels, name_classes
from v2serve.envelopes.signature import Spec

LINES, BY_INDEX = "labels.txt", "index_to_name.json"
CLEAN = "cat\ndog\nfox\n"


def config(*names):
    return json.dumps({"id2label": dict(enumerate(names))})


def saved(folder, files):
    for name, text in files.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def best(folder, is_only_output=True):
    return classified(Tensor("y", "INT32", np.int32([[0, 9, 0]])), 1, True, str(folder), is_only_output).data.item()


@pytest.mark.parametrize(
    "files",
    [
        {LINES: CLEAN},
        {LINES: "cat \r\n\tdog\r\nfox\r\n\r\n".encode("utf-8-sig")},
        {LINES: "cat\rdog\rfox".encode("utf-16")},
        {LINES: "c\u2028at\ndog\nfox"},
        {BY_INDEX: '{"2": "fox", "0": ["n01", "cat"], "1": ["n02", "dog"]}'.encode("utf-16")},
        {BY_INDEX: '["cat", "dog", "fox"]'},
        {BY_INDEX: '{"object_type_names": ["cat", "dog", "fox"]}'},
        {LINES: CLEAN, BY_INDEX: '["Cat", "dog", "fox"]', "config.json": config("cat", "Dog, hound", "fox")},
        {LINES: CLEAN, "config.json": config("LABEL_0", "LABEL_1", "LABEL_2")},
        {LINES: CLEAN, "config.json": "[1"},
    ],
)
def test_files_as_people_save_them(tmp_path, files):
    check_labels(saved(tmp_path, files), {"y": Spec("FP32", [-1, 3])}, True)
    assert best(tmp_path) == b"9:1:dog"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({LINES: "animal\n" + CLEAN}, "has 4 labels, but the output 'y' has 3"),
        ({LINES: "Label\ncat\ndog\n"}, "line 1.*heading"),
        ({LINES: "dog\nfox\n"}, "has 2 labels"),
        ({LINES: "cat\n\ndog\nfox\n"}, "line 2 is blank"),
        ({LINES: "\ncat\ndog\n"}, "line 1 is blank"),
        ({LINES: "1 dog\n0 cat\n2 fox"}, "out of order"),
        ({LINES: "chat\nchien\nléopard".encode("cp1252")}, "save it as UTF-8"),
        ({BY_INDEX: '{"1": "cat", "2": "dog", "3": "fox"}'}, "class 0 has no name"),
        ({BY_INDEX: '{"0": "cat", "2": "dog", "3": "fox"}'}, "class 1 has no name"),
        ({BY_INDEX: '{"0": "cat", "1": "dog", "1": "elk", "2": "fox"}'}, "class 1 is named twice"),
        ({BY_INDEX: '{"cat": 0, "dog": 1, "fox": 2}'}, "a number and a name"),
        ({BY_INDEX: '["cat", null, "fox"]'}, "a number and a name"),
        ({BY_INDEX: '"cat"'}, "expected an object"),
        ({LINES: CLEAN, BY_INDEX: '["dog", "cat", "fox"]'}, "class 0 is 'cat' in labels.txt, but 'dog'"),
        ({LINES: CLEAN, "config.json": config("cat", "fox", "dog")}, "class 1 .* id2label"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, files, words):
    with pytest.raises(ValueError, match=words):
        check_labels(saved(tmp_path, files), {"y": Spec("FP32", [-1, 3])}, True)
    with pytest.raises(V2Error, match=words):
        best(tmp_path)


def test_labels_of_another_output_are_not_used(tmp_path):
    outputs = {"y": Spec("FP32", [-1, 3]), "z": Spec("FP32", [-1, 2])}
    check_labels(saved(tmp_path, {LINES: "no\nyes"}), outputs, True)
    assert best(tmp_path, is_only_output=False) == b"9:1"
    with pytest.raises(ValueError, match="has 2 labels"):
        check_labels(tmp_path, outputs | {"z": Spec("FP32", [-1, 8])}, True)
    check_labels(tmp_path, {"boxes": Spec("FP32", [-1, 100, 4])}, True)


def test_sorted_scores_are_not_named_by_their_place(tmp_path):
    assert best(saved(tmp_path, {LINES: CLEAN, "v2serve.json": '{"format": 1, "handler": "image"}'})) == b"9:1"


def test_id2label_is_checked_and_its_placeholders_are_named(tmp_path):
    assert name_classes({1: "dog", 0: "cat"}, tmp_path) == {0: "cat", 1: "dog"}
    with pytest.raises(ValueError, match=r"id2label.*class 0 has no name"):
        name_classes({1: "cat", 2: "dog"}, tmp_path)
    assert name_classes({0: "LABEL_0", 1: "LABEL_1"}, saved(tmp_path, {LINES: "no\nyes"})) == {0: "no", 1: "yes"}
    with pytest.raises(ValueError, match="has 2 labels, but the model has 1"):
        name_classes({0: "LABEL_0"}, tmp_path)
