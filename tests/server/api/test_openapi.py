"""`/openapi.json`, on one server with a tiny model of each kind."""

import jsonschema
import pytest
import torch

from support.bodies import body, tensor
from support.openapi import send_examples
from support.packing import archive_for_torchserve, pack
from support.servers import Server
from support.tiny_models import tiny_decoder, tiny_resnet, tiny_text_model

pytestmark = pytest.mark.slow

KEY = "5c1e97d04b7a83f2"
LETTERS = """
from v2serve.handlers import Handler, Spec

class Letters(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {"embedding": Spec("FP32", [-1, 2]), "counts": Spec("BYTES", [-1])}

    def forward(self, batch):
        counts = [{"a": text.count("a"), "b": text.count("b")} for text in batch["text"]]
        return {"embedding": [list(count.values()) for count in counts], "counts": counts}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    store = folder / "store"
    (folder / "letters.py").write_text(LETTERS)
    (folder / "keys").write_text(KEY)
    rows = {"input": {0: torch.export.Dim("rows")}}
    program = torch.export.export(torch.nn.Conv2d(3, 1, 8), (torch.rand(2, 3, 8, 8),), dynamic_shapes=rows)
    torch.export.save(program, folder / "net.pt2")
    pack(store, "module", "module", model=str(folder / "net.pt2"))
    pack(store, "chat", "generation", model=tiny_decoder(folder / "chat"))
    features = {"handler": {"task": "feature-extraction"}}
    pack(store, "features", "pipeline", features, model=tiny_text_model(folder / "bert", "BertModel"))
    pack(store, "image", "image", model=tiny_resnet(folder / "resnet", size={"shortest_edge": 16}))
    for name in ("letters", "letters2"):
        pack(store, name, folder / "letters.py")
    for version in ("1.0", "2.0"):
        pack(store, "adder", "adder.py", version=version)
    pack(store, "totals", "totals.py")
    archive_for_torchserve(store, "stock", "pairs_handler.py")
    with Server(store, "--api-key-file", folder / "keys") as running:
        running.headers = {"Authorization": f"Bearer {KEY}"}
        yield running


def test_every_example_works_and_fits_its_schema(server):
    answers = send_examples(server)
    on_v2 = {model for path, model in answers if path.endswith("/infer")}
    assert on_v2 == {"module", "chat", "features", "image", "letters", "letters2", "adder", "totals"}
    assert {path for path, model in answers if model == "chat"} == {
        *(f"/v2/models/chat/{route}" for route in ("infer", "generate", "generate_stream")),
        *("/predictions/chat", "/v1/models/chat:predict", "/v1/completions", "/v1/chat/completions"),
    }
    assert answers["/predictions/adder", "adder"].json == {"sum": [[1, 1, 1]], "largest": [0]}
    assert {("/v1/embeddings", "letters"), ("/v1/embeddings", "letters2")} <= answers.keys()


def test_a_schema_holds_the_signature_and_the_parameters(server):
    document = server.get("/openapi.json").json
    assert document["security"] == [{"key": []}] and "/predictions/stock" in document["paths"]
    schema = document["paths"]["/v2/models/adder/infer"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["properties"]["parameters"]["properties"] == {"scale": {"type": "number", "default": 1}}
    a, b = (tensor(name, [[1.0, 2, 3]], "FP32") for name in "ab")
    good = [body(a, id="1"), body(a, b, id="1", scale=2)]
    bad = [body(b, id="1"), body(a, id="1", scale="twice"), body(tensor("a", [[1.0, 2]], "FP32"), id="1")]
    for sent in good + bad:
        is_answered = server.infer("adder", sent).status == 200
        assert jsonschema.Draft202012Validator(schema).is_valid(sent) == is_answered == (sent in good)


def test_a_caller_with_no_key_learns_nothing(server):
    answer = server.request("GET", "/openapi.json", headers={"Authorization": ""})
    assert answer.status == 401 and b"adder" not in answer.body


def test_teis_routes_choose_among_embedding_models_by_the_path(server):
    assert "/embed" not in server.get("/openapi.json").json["paths"]
    sent = {"inputs": "aaabbbb"}
    assert "/tei/letters" in server.request("POST", "/embed", sent).error
    assert server.request("POST", "/tei/letters/embed", sent).json == [pytest.approx([0.6, 0.8])]
    assert server.request("POST", "/embed", sent | {"model": "letters2", "normalize": False}).json == [[3, 4]]
    assert server.request("POST", "/tei/letters/embed", sent | {"dimensions": 1}).status == 422


def test_a_result_that_is_json_is_not_left_in_a_string(server):
    assert server.request("POST", "/predictions/letters", b"abb").json["counts"] == {"a": 1, "b": 2}
    (row,) = server.request("POST", "/v1/models/letters:predict", {"instances": ["abb"]}).json["predictions"]
    assert row["counts"] == {"a": 1, "b": 2}
    features = server.request("POST", "/predictions/features", b"a").json["json"]
    assert torch.tensor(features).shape == (1, 3, 16)
    assert server.infer("features", body(tensor("text", ["a"])))["json"][0].startswith("[[[")
