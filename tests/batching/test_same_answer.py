"""Any mix of requests, shapes, parameters and faults gives each request the answer that it gets alone."""

import json

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bodies import body, tensor
from support.torchserve_worker import Loaded
from v2serve.handlers import Handler, InvalidRequest, Param, Ragged, Response, Spec

FAULTS = ["", "", "", "", "prepare", "forward", "refuse", "rows", "memory", "finish", "exit"]


class Mixer(Handler):
    """Integer arithmetic, so that equal means equal. Every output depends on masks, parameters and row order."""

    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8"), "dense": Spec("INT64", [-1, -1], optional=True)}
    params = {
        "scale": Param(1, choices=[1, 2, 3]),
        "shift": Param(0, per_row=True, input="text"),
        "side": Param("right", per_row=True),
        "fault": Param("", per_row=True),
    }

    def prepare(self, request):
        if request.params["fault"] == "prepare":
            raise RuntimeError("in prepare")
        ids = Ragged([list(text.encode()) for text in request["text"]], pad=-7, side=request.params["side"])
        again = Ragged(ids.rows, packed=True)
        dense = {"dense": request["dense"]} if "dense" in request else {}
        return {"ids": ids, "packed": again, "text": request["text"], **dense}

    def forward(self, batch):
        faults = set(batch.column("fault"))
        ids = batch["ids"].mul_(batch.params["scale"])  # in place, which a retry must not see
        if "forward" in faults:
            raise RuntimeError("in forward")
        if "exit" in faults:
            raise SystemExit
        if "refuse" in faults:
            raise InvalidRequest("refused in forward")
        if "memory" in faults or batch.rows > self.config["memory_rows"]:
            raise torch.OutOfMemoryError
        total = (ids * batch.mask("ids")).sum(1) + batch.column("shift")
        return {
            "total": total[:0] if "rows" in faults else total,
            "each": batch.unpad("ids", ids + batch.column("shift")[:, None]),
            "packed": batch.unpad("packed", batch["packed"] + 1),
            "counts": batch.offsets("packed").diff() + batch.mask("packed").sum(1),
            "upper": [text.upper() for text in batch["text"]],
            "mixed": [len(text) / 2 if len(text) % 2 else len(text) for text in batch["text"]],
            **({"dense": batch["dense"].cumsum(1)} if "dense" in batch else {}),
        }


class FinishingMixer(Mixer):
    def finish(self, request, outputs):
        if request.params["fault"] == "finish":
            raise RuntimeError("in finish")
        outputs["total"] += 1
        return Response(outputs, parameters={"echo": request.parameters.get("undeclared")})


@st.composite
def requests(draw):
    texts = draw(st.lists(st.text("abé", max_size=draw(st.sampled_from([2, 30]))), max_size=7))
    inputs = [tensor("text", texts, "BYTES", parameters=draw(st.sampled_from([{}, {"shift": 100}])))]
    if width := draw(st.integers(0, 2)):
        rows = len(texts) + draw(st.sampled_from([0] * 9 + [1]))
        inputs.append(tensor("dense", torch.arange(rows * width).reshape(rows, width) + draw(st.integers(0, 99))))
    sent = body(
        *inputs,
        id=draw(st.none() | st.text(max_size=3)),
        outputs=draw(st.sampled_from([[], [], ["total"], ["each_lengths", "upper"], ["dense"], ["nope"]])),
        scale=draw(st.sampled_from([1, 1, 1, 2, "2", 4])),
        shift=draw(st.integers(-5, 5)),
        side=draw(st.sampled_from(["right", "right", "left"])),
        fault=draw(st.sampled_from(FAULTS)),
        undeclared=draw(st.integers(0, 9)),
        binary_data_output=draw(st.booleans()),
    )
    return json.dumps(sent).encode()[: draw(st.sampled_from([None] * 15 + [-3]))]


limits = st.fixed_dictionaries(
    {"max_tokens": st.sampled_from([20, 100, 10_000]), "forward_cost": st.sampled_from([1, 24, 10_000])}
).flatmap(lambda base: st.sampled_from([base, {**base, "max_rows": 3}, {**base, "buckets": [2, 4, 8]}]))


@settings(max_examples=400)
@given(
    st.sampled_from([Mixer, FinishingMixer]),
    st.lists(requests(), min_size=2, max_size=12),
    limits,
    st.sampled_from([2, 5, 999]),
)
def test_the_same_answer_alone_and_in_any_batch(handler, window, batching, memory_rows):
    together = Loaded(handler, batching=batching, handler={"memory_rows": memory_rows})(*window)
    alone = Loaded(handler, handler={"memory_rows": 999})
    for sent, answer in zip(window, together, strict=True):
        (expected,) = alone(sent)
        assert (answer.status, answer.body) == (expected.status, expected.body)


def test_the_answer_alone_is_the_right_one():
    model = Loaded(Mixer, handler={"memory_rows": 9})
    (answer,) = model(body(tensor("text", ["ab", "a"]), scale=2, shift=1, side="left"))
    assert answer["total"].tolist() == [391, 195]
    assert answer["each"].tolist() == [[195, 197], [195, 0]]
    assert answer["each_lengths"].tolist() == [2, 1]
    assert (answer["packed"].tolist(), answer["counts"].tolist()) == ([[98, 99], [98, 0]], [4, 2])
    assert answer["upper"].tolist() == ["AB", "A"]
