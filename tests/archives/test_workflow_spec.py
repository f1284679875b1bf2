"""A workflow's spec is read as TorchServe reads it, or refused with the cause."""

import json
import zipfile

import pytest

from v2serve.archives.errors import ArchiveError
from v2serve.archives.reader import unpack
from v2serve.archives.targets import resolve_target
from v2serve.archives.workflow import Node, read_workflow
from v2serve.archives.writer import Recipe, pack
from v2serve.server.models.store import Store

SPEC = """models:
    early: {url: a.mar}
    batch-size: 8
    late: {url: b.mar, timeout-ms: 5}
    retry-attempts: 0
dag:
    start: [early, late, ""]
    early: [end]
    late: [end]
    end:
"""


def read(folder, spec, spec_file="spec.yaml"):
    manifest = {"workflow": {"workflowName": "flow", "specFile": spec_file, "handler": "functions.py"}}
    with zipfile.ZipFile(folder / "flow.war", "w") as archive:
        archive.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("spec.yaml", spec)
        archive.writestr("functions.py", "")
    (folder / "scratch").mkdir()
    return read_workflow(folder / "flow.war", "", folder / "scratch")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_shared_setting_applies_to_the_models_below_it_and_to_all_functions(tmp_path, encoding):
    workflow = read(tmp_path, SPEC.replace("\n", "\r\n").encode(encoding))
    function = Node(max_batch_delay=0, retry_attempts=0)
    late = Node("b.mar", batch_size=8, timeout_ms=5)
    assert workflow.nodes == {"start": function, "early": Node("a.mar"), "late": late, "end": function}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("dag: {a: [b]}", "no section 'models'"),
        ("models: {}\ndag: {a: [c], b: [c]}", r"only one start node, and this has \['a', 'b'\]"),
        ("models: {}\ndag: {a: [b], b: [b]}", "a cycle: b -> b"),
        ("models: {}\ndag: {a: b}", "dag: Expected `array"),
        ("models: {}\ndag: {a: [b], a: [c]}", "the key 'a' is repeated"),
        ("models: {batch_size: 4}\ndag: {a: [b]}", "did you mean 'batch-size'"),
        ("models: {m: {url: m.mar, retry_attempts: 0}}\ndag: {a: [m]}", "did you mean 'retry-attempts'"),
        ("models: {m: {url: m.mar, batch-size: 0}}\ndag: {a: [m]}", "models: m: .*batch-size"),
        ("models: {m: {batch-size: 2}}\ndag: {a: [m]}", "m: expected a model with a url"),
        ("models: {}\ndag: {a: [b c]}", "model name 'flow__b c'"),
    ],
)
def test_a_mistake_is_named(tmp_path, spec, cause):
    with pytest.raises(ArchiveError, match=f"^flow.war: .*{cause}"):
        read(tmp_path, spec)


def test_the_spec_must_be_inside_the_archive(tmp_path):
    (tmp_path / "outside.yaml").write_text(SPEC)
    with pytest.raises(ArchiveError, match="leaves the archive's folder"):
        read(tmp_path, SPEC, "../outside.yaml")


def test_a_workflow_in_the_place_of_a_model_is_told_where_it_goes(tmp_path):
    file = read(tmp_path, SPEC).path
    for use in (
        lambda: resolve_target(str(file), Recipe(name="")),
        lambda: pack(Recipe(name="flow", model=str(file)), tmp_path, print),
        lambda: pack(Recipe(name="flow", handler=str(file)), tmp_path, print),
        lambda: pack(Recipe(name="flow.war"), tmp_path, print),
        lambda: unpack(file, tmp_path / "model"),
        lambda: Store(tmp_path).at("flow.war", ""),
    ):
        with pytest.raises(ArchiveError, match=r"flow.war is a TorchServe workflow.*POST /workflows\?url=flow.war"):
            use()
