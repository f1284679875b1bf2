"""Forwards that yield, and `join`, `step` and `leave`, without a server."""

import itertools
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import MODELS, ROOT
from v2serve.envelopes import V2Error
from v2serve.handlers import Handler, InvalidRequest, Param, Ragged, Spec
from v2serve.handlers.testing import Harness

COUNTING = runpy.run_path(str(MODELS / "counting.py"))
Speller = runpy.run_path(str(MODELS / "speller.py"))["Speller"]
both_kinds = pytest.mark.parametrize("kind", ["Yielding", "Stepping"])


def counting(start, count, **parameters):
    return {"inputs": {"start": np.ravel(start), "count": np.ravel(count)}, "parameters": parameters}


def numbers(chunks):
    return [n for chunk in chunks for n in chunk.outputs["n"].tolist()]


def test_texts_are_joined_and_each_row_ends_by_itself():
    harness = Harness(Speller)
    asked = [["cat"], ["", "a", "猫です"], [""]]
    results = harness.infer_batch([{"inputs": {"word": words}} for words in asked])
    assert [result.outputs["letter"].tolist() for result in results] == asked
    assert harness.forwards == [3, 2, 2]
    assert harness.infer({"word": [""]})["letter"].tolist() == [""]
    assert harness.check_batching() == []


def test_a_chunk_of_some_rows_says_which():
    chunks = Harness(Speller).stream({"word": ["a", "bc"]})
    assert [(item.outputs["letter"].tolist(), item.parameters) for item in chunks] == [
        (["a", "b"], {}),
        (["c"], {"chunk_rows": "1"}),
    ]


def test_finish_sees_each_chunk_beside_the_rows_that_it_is_of():
    class Labelled(Speller):
        def finish(self, request, outputs):
            return {"text": [f"{word}:{item} " for word, item in zip(request["word"], outputs["letter"], strict=True)]}

    assert Harness(Labelled).infer({"word": ["a", "bc"]})["text"].tolist() == ["a:a ", "bc:b bc:c "]


def test_arrays_are_joined_along_their_second_axis(gpu):
    class Pieces(Handler):
        inputs = {"n": Spec("INT64", [-1])}
        outputs = {
            "pairs": Spec("INT64", [-1, 2]),
            "uneven": Spec("INT64", [-1, -1]),
            "step": Spec("INT64", [-1], join="last"),
        }

        def forward(self, batch):
            for i in itertools.count():
                batch.done |= batch["n"] <= i
                step = torch.full_like(batch["n"], i)
                yield {
                    "pairs": torch.stack([batch["n"], step], 1),
                    "uneven": Ragged([[7] * i] * batch.rows),
                    "step": step,
                }

    harness = Harness(Pieces, gpu_id=gpu)
    assert {name: array.tolist() for name, array in harness.infer({"n": [1, 3]}).items()} == {
        "pairs": [[1, 0, 0, 0, 0, 0], [3, 0, 3, 1, 3, 2]],
        "pairs_lengths": [2, 6],
        "uneven": [[0, 0, 0], [7, 7, 7]],
        "uneven_lengths": [0, 3],
        "step": [0, 2],
    }
    assert harness.infer({"n": [0]})["pairs"].shape == (1, 0)
    assert harness.infer({"n": np.zeros(0, np.int64)})["step"].shape == (0,)


def test_a_handler_with_no_rows_streams_too():
    class Whole(Handler):
        batched = False

        def forward(self, batch):
            for n in batch["x"].tolist():
                yield {"text": str(n), "listed": [str(n)], "pair": np.array([n, n])}

    outputs = Harness(Whole).infer({"x": [1, 2]})
    assert [outputs[name].tolist() for name in outputs] == ["12", ["12"], [1, 1, 2, 2]]


@both_kinds
def test_a_stream_begins_in_the_middle_of_another_and_one_that_is_closed_frees_its_row(kind, tmp_path):
    harness = Harness(COUNTING[kind], settings={"handler": {"trace": str(trace := tmp_path / "trace")}})
    endless = harness.stream(**counting(1000, 1 << 60))
    assert numbers(itertools.islice(endless, 2)) == [1000, 1001]
    assert numbers(harness.stream(**counting(5, 3))) == [5, 6, 7]
    assert numbers(itertools.islice(endless, 9)) == list(range(1002, 1011))
    endless.close()
    trace.write_text("")
    assert harness.infer(**counting(5, 2))["n"].tolist() == [[5, 6]]
    assert "1000" not in trace.read_text() and not getattr(harness.handler, "rows", None)


def test_generators_can_be_kept_from_interleaving(tmp_path):
    settings = {"handler": {"trace": str(trace := tmp_path / "trace")}, "batching": {"interleave": False}}
    harness = Harness(COUNTING["Yielding"], settings=settings)
    first = harness.stream(**counting(10, 4))
    next(first)
    assert numbers(harness.stream(**counting(20, 2))) == [20, 21]
    assert [item for item in trace.read_text().split() if item in ("10", "20")] == ["10"] * 4 + ["20"] * 2


def test_one_generators_autocast_does_not_reach_another():
    class Casting(Handler):
        params = {"half": Param(False)}

        def forward(self, batch):
            with torch.autocast("cpu", enabled=batch.params["half"]):
                for _ in range(3):
                    yield {"dtype": [str((batch["x"] @ batch["x"]).dtype)]}

    harness = Harness(Casting)
    streams = [harness.stream({"x": np.ones((1, 1), np.float32)}, {"half": half}) for half in (True, False)]
    seen = [{chunk.outputs["dtype"][0] for chunk in stream} for stream in streams]
    assert seen == [{"torch.bfloat16"}, {"torch.float32"}] and not torch.is_autocast_enabled("cpu")


REQUESTS = st.lists(
    st.tuples(
        st.lists(st.integers(1, 6), min_size=1, max_size=3),
        st.sampled_from(["", "", "", "raise", "refuse", "finish", "join"]),
        st.integers(0, 5),
        st.integers(0, 3),
    ),
    min_size=1,
    max_size=7,
)


@both_kinds
@settings(max_examples=60)
@given(REQUESTS, st.integers(1, 8))
def test_each_request_gets_what_it_gets_alone_whoever_joins_or_fails(kind, plans, max_rows):
    harness = Harness(COUNTING[kind], settings={"batching": {"max_rows": max_rows}})
    asked = [
        counting([1000 * n + 100 * row for row in range(len(counts))], counts, act=act, at=at)
        for n, (counts, act, at, _) in enumerate(plans, 1)
    ]

    def outcome(result):
        return str(result) if isinstance(result, V2Error) else result.outputs["n"].tolist()

    def read(stream, seen):
        try:
            seen += numbers(stream)
        except V2Error as error:
            return error.kind
        return sorted(seen)

    alone = [harness.infer_batch([item])[0] for item in asked]
    for together, expected in zip(harness.infer_batch(asked), alone, strict=True):
        assert outcome(together) == outcome(expected) or together.kind is expected.kind
    streams = []
    for item, (counts, act, _, lead) in zip(asked, plans, strict=True):
        stream = harness.stream(**item)
        streams.append((stream, [] if act else numbers(itertools.islice(stream, min(lead, max(counts))))))
    for (stream, seen), expected in zip(streams, alone, strict=True):
        is_refused = isinstance(expected, V2Error)
        assert read(stream, seen) == (expected.kind if is_refused else sorted(filter(None, expected.outputs["n"].flat)))
    assert not getattr(harness.handler, "rows", None)


@both_kinds
def test_a_stream_that_would_not_go_on_as_it_began_fails_and_is_not_spliced(kind):
    harness = Harness(COUNTING[kind])
    asked = [counting(0, 5, act="random"), counting(9, 5, act="raise", at=2)]
    random, _ = (harness.stream(**item) for item in asked)
    with pytest.raises(V2Error, match="did not give the same chunks"):
        list(random)
    assert harness.infer_batch(asked)[0].outputs["n"].shape == (1, 5)  # nothing had left, so it began again


@both_kinds
def test_without_retries_a_failed_step_fails_its_rows_and_shows_them_nothing(kind):
    harness = Harness(COUNTING[kind], settings={"batching": {"retry": False}})
    results = harness.infer_batch([counting(0, 5), counting(9, 5, act="refuse", at=2), counting(3, 1)])
    assert [result.kind.http for result in results[:2]] == [500, 500] and "no more of" not in str(results[0])
    assert results[2].outputs["n"].tolist() == [[3]]


@pytest.mark.parametrize("retry", [True, False])
def test_a_row_that_has_ended_cannot_fail_the_last_one_with_its_own_words(retry):
    class Limited(Handler):
        def forward(self, batch):
            for i in range(int(batch["count"].max())):
                if (batch["start"] + i).max() >= 100:
                    raise InvalidRequest(f"past the end, from {batch['start'].tolist()}")
                batch.done |= batch["count"] <= i
                yield {"n": batch["start"] + i}

    _, last = Harness(Limited, settings={"batching": {"retry": retry}}).infer_batch([counting(97, 1), counting(0, 6)])
    assert last.outputs["n"].tolist() == [[0, 1, 2, 3, 4, 5]] if retry else "97" not in last.message


def test_rows_that_fail_only_in_a_crowd_are_run_in_a_smaller_one():
    class Cramped(COUNTING["Stepping"]):
        def step(self):
            if len(self.rows) > 2:
                raise MemoryError
            return super().step()

    results = Harness(Cramped).infer_batch([counting(n, 4) for n in range(7)])
    assert [result.outputs["n"].tolist() for result in results] == [[list(range(n, n + 4))] for n in range(7)]


def test_requests_that_differ_in_a_splitting_parameter_share_no_step():
    class Scaled(COUNTING["Stepping"]):
        params = {**COUNTING["Stepping"].params, "scale": Param(1)}

        def join(self, batch):
            self.scale = batch.params["scale"]
            super().join(batch)

        def outputs_of(self, rows):
            return {"n": super().outputs_of(rows)["n"] * self.scale}

    results = Harness(Scaled).infer_batch([counting(1, 2, scale=scale) for scale in (1, 10, 1)])
    assert [result.outputs["n"].tolist() for result in results] == [[[1, 2]], [[10, 20]], [[1, 2]]]


def test_an_endless_stream_does_not_hang_the_warm_up_or_the_check():
    class Clock(Handler):
        inputs = {"x": Spec("FP32", [-1])}

        def forward(self, batch):
            while True:
                yield batch["x"]

    harness = Harness(Clock)
    assert harness.check_batching() == []
    assert next(harness.stream({"x": [2.0]})).outputs["predictions"].tolist() == [2]


def test_a_missing_hook_is_named():
    with pytest.raises(TypeError, match="leave is missing"):
        Harness(type("Half", (Handler,), {"join": lambda *_: None, "step": lambda _: None}))


def test_the_melody_example(gpu):
    harness = Harness(runpy.run_path(str(ROOT / "examples/melody/handler.py"))["Melody"], gpu_id=gpu)
    short, long = harness.infer_batch([{"inputs": {"pitches": [item]}} for item in ([440.0], [200.0, 800.0])])
    notes = np.concatenate([short.outputs["sound"], long.outputs["sound"].reshape(2, -1)])
    assert (4 * np.abs(np.fft.rfft(notes)).argmax(1)).tolist() == [440, 200, 800]
    assert harness.forwards == [2, 1] and harness.check_batching() == []


@both_kinds
@pytest.mark.parametrize("max_rows", [2, 3, 4])
def test_the_check_passes_a_sound_stream_however_its_rows_are_batched(kind, max_rows):
    class Endless(COUNTING[kind]):
        def prepare(self, request):
            return {"start": request["start"], "count": request["count"] + 100}

    assert Harness(Endless, settings={"batching": {"max_rows": max_rows}}).check_batching() == []
