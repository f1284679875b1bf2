"""A pipeline with stand-ins for its models, and no server."""

import asyncio
import gc
import itertools
import weakref

import numpy as np
import pytest

from v2serve.envelopes import V2Error
from v2serve.handlers import CallError, Handler, InvalidRequest, Param, Pipeline, Ragged, Response, Spec
from v2serve.handlers.loading.class_check import check_class
from v2serve.handlers.testing import Harness
from v2serve.runtime.runs import current_run


def pipeline(run, **attributes):
    return type("Flow", (Pipeline,), {"uses": ["a"], "run": run, **attributes})


async def pass_on(self, request):
    return await self.call("a", request.inputs, request.params)


async def stream_on(self, request):
    async for chunk in self.stream("a", request.inputs):
        yield chunk


class Double(Handler):
    inputs = {"x": Spec("INT64", [-1])}

    def forward(self, batch):
        return {"y": batch["x"] * 2}


async def doubled_later(inputs, parameters):
    await asyncio.sleep(0.001)
    return {"y": inputs["x"] * 2}


@pytest.mark.parametrize(
    "stand_in",
    [{"y": [2, 4]}, lambda inputs, _: {"y": inputs["x"] * 2}, doubled_later, Double, Harness(Double)],
    ids=["dict", "function", "coroutine", "class", "harness"],
)
@pytest.mark.parametrize("run", [pass_on, stream_on])
def test_each_kind_of_stand_in_answers_a_call_and_a_stream(stand_in, run):
    (chunk,) = Harness(pipeline(run), models={"a": stand_in}).stream({"x": [1, 2]})
    assert chunk.outputs["y"].tolist() == [2, 4]


def test_an_answered_request_is_freed_without_a_collection():
    runs = []

    async def run(self, request):
        runs.append(weakref.ref(current_run()))
        return {"y": request["x"]}

    harness = Harness(pipeline(run), models={"a": {}})
    gc.disable()
    try:
        for _ in range(2):
            harness.infer({"x": [1]})
        assert runs[0]() is None
    finally:
        gc.enable()


def test_the_signature_and_load_apply_as_in_a_handler():
    def load(self):
        self.uses = [self.config["model"]]

    declared = {"inputs": {"t": Spec("BYTES", [-1], encoding="utf-8")}, "outputs": {"y": Spec("FP32", [-1])}}
    flow = pipeline(pass_on, load=load, params={"n": Param(1, minimum=1)}, **declared)
    lengths = {"a": lambda inputs, parameters: {"y": [float(len(text)) * parameters["n"] for text in inputs["t"]]}}
    harness = Harness(flow, settings={"handler": {"model": "a/2.0"}}, models=lengths)
    answer = harness.infer({"t": ["café"]}, {"n": 2})["y"]
    assert (answer.tolist(), answer.dtype) == ([8], np.float32)
    with pytest.raises(V2Error, match="parameter 'n'"):
        harness.infer({"t": ["a"]}, {"n": 0})
    with pytest.raises(V2Error, match=r"output 'z'.*declares only"):
        Harness(pipeline(pass_on, **declared), models={"a": {"z": [1]}}).infer({"t": ["a"]})


def test_many_requests_are_open_at_once_and_one_fails_alone():
    arrived = []

    async def run(self, request):
        arrived.append(request)
        while len(arrived) < 100:
            await asyncio.sleep(0)
        return {"y": [100 // int(request["x"][0])]}

    results = Harness(pipeline(run, uses=[])).infer_batch([{"inputs": {"x": [n]}} for n in range(100)])
    assert "ZeroDivisionError in run" in results[0].message
    assert [result.outputs["y"].item() for result in results[1:]] == [100 // n for n in range(1, 100)]


def test_a_fan_out_is_bounded():
    running, most = set(), []

    async def slow(inputs, parameters):
        running.add(inputs["x"].item())
        most.append(len(running))
        await asyncio.sleep(0.001)
        running.remove(inputs["x"].item())
        return inputs

    async def run(self, request):
        return {"x": [each["x"][0] for each in await asyncio.gather(*(self.call("a", {"x": [n]}) for n in range(40)))]}

    assert Harness(pipeline(run, max_calls=4), models={"a": slow}).infer({"x": [0]})["x"].tolist() == list(range(40))
    assert max(most) == 4


def test_open_streams_do_not_use_up_the_bound():
    async def run(self, request):
        streams = [self.stream("a", {"x": [n]}) for n in range(3)]
        return {"x": [(await anext(stream)).outputs["x"][0] for stream in streams * 2]}

    harness = Harness(pipeline(run, max_calls=1), models={"a": lambda inputs, _: itertools.repeat(inputs)})
    assert harness.infer({"x": [0]})["x"].tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_failed_call_ends_the_others_of_its_request(in_a_group):
    begun, cancelled = [], []

    async def picky(inputs, parameters):
        begun.append(inputs["x"].item())
        if begun[-1] == 1:
            raise InvalidRequest("not 1")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(inputs["x"].item())

    async def run(self, request):
        calls = [self.call("a", {"x": [n]}) for n in range(20)]
        if not in_a_group:
            await asyncio.gather(*calls)
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(call)

    with pytest.raises(V2Error, match="the call to 'a' failed: not 1") as caught:
        Harness(pipeline(run, max_calls=3), models={"a": picky}).infer({"x": [0]})
    assert (caught.value.kind.http, type(caught.value.__cause__)) == (400, CallError)
    assert len(begun) <= 4 and sorted([*cancelled, 1]) == begun


def test_chunks_are_joined_by_row_and_are_not_changed_by_later_ones():
    async def run(self, request):
        reused = np.zeros((2, 1), np.int64)
        for n in range(2):
            reused[:] = n
            yield {"text": ["a", "b"], "n": reused}
        yield Response({"text": ["!"], "n": Ragged([[7, 8]])}, {"chunk_rows": "1"})

    harness = Harness(pipeline(run, uses=[]))
    assert [chunk.outputs["n"].tolist() for chunk in harness.stream({"x": [0]})] == [[[0], [0]], [[1], [1]], [[7, 8]]]
    joined = harness.infer({"x": [0]})
    assert (joined["text"].tolist(), joined["n_lengths"].tolist()) == (["aa", "bb!"], [2, 4])
    assert joined["n"][1].tolist() == [0, 1, 7, 8]


def test_a_stream_that_is_left_runs_its_finally_block():
    ended = []

    async def run(self, request):
        try:
            for n in itertools.count():
                yield {"n": [n]}
        finally:
            ended.append(True)

    stream = Harness(pipeline(run, uses=[])).stream({"x": [0]})
    assert next(stream).outputs["n"].tolist() == [0]
    stream.close()
    assert ended == [True]


def test_a_text_that_a_model_cut_is_reported():
    harness = Harness(pipeline(pass_on), models={"a": Response({"y": [1]}, {"truncated": True})})
    assert harness.infer_batch([{"inputs": {"x": [0]}}])[0].parameters == {"truncated": True}


def test_it_runs_inside_a_callers_event_loop():
    async def ask():
        return Harness(pipeline(pass_on), models={"a": doubled_later}).infer({"x": [4]})

    assert asyncio.run(ask())["y"].tolist() == [8]


async def returns_nothing(self, request):
    pass


async def exits(self, request):
    await asyncio.create_task(exit_now())


async def exit_now():
    raise SystemExit


async def awaits_cancelled(self, request):
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


@pytest.mark.parametrize(
    ("run", "uses", "message"),
    [
        (returns_nothing, [], "returned nothing"),
        (exits, [], "SystemExit"),
        (awaits_cancelled, [], "had been cancelled"),
        (pass_on, ["b"], r"called 'a', which is not in its `uses`: \['b'\]"),
        (pass_on, ["a/1", "a/2"], "several versions of 'a'"),
    ],
)
def test_a_mistake_in_run_fails_its_request(run, uses, message):
    with pytest.raises(V2Error, match=message):
        Harness(pipeline(run, uses=uses), models={use: {"y": [0]} for use in uses}).infer({"x": [0]})


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({"run": lambda self, request: {}}, {}, "must define `async def run"),
        ({"load": exit_now}, {}, "load must be a plain `def`"),
        ({"forward": print}, {}, "only a Handler has"),
        ({"sessions": True}, {}, "keeps none"),
        ({"uses": "a"}, {}, "expected a list like"),
        ({"uses": ["a:2"]}, {}, "expected a list like"),
        ({"uses": ["flow"]}, {}, "a cycle, flow -> flow"),
        ({"max_calls": 0}, {}, "at least 1"),
        ({"inputs": {"x": Spec("FP32", [-1])}, "example": {"x": ["a"]}}, {}, "`example` does not fit"),
        ({}, {"settings": {"feeders": 2}}, "cannot have feeders"),
        ({}, {}, "uses 'a': give a stand-in"),
        ({}, {"models": {"b": {}}}, "'b', which is not in"),
    ],
)
def test_what_cannot_work_is_refused_at_load(attributes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Harness(pipeline(**{"run": pass_on, **attributes}), **options)


def test_pack_notices_a_misspelt_attribute():
    with pytest.raises(ValueError, match="did you mean 'uses'"):
        check_class(type("Flow", (Pipeline,), {"use": ["a"], "run": pass_on}))


@pytest.mark.parametrize("hook", ["load", "prepare", "forward", "finish", "handle", "initialize"])
@pytest.mark.parametrize("function", [pass_on, stream_on])
def test_an_async_hook_on_a_handler_is_refused(hook, function):
    for check in (Harness, check_class):
        with pytest.raises(TypeError, match=rf"{hook} is `async def`.*Pipeline"):
            check(type("Eager", (Double,), {hook: function}))
