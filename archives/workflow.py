"""Reads a TorchServe workflow archive (`.war`), and makes the model folders of its functions and of its graph."""

import graphlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from v2serve.common.settings import closest

from .errors import ArchiveError
from .model_yaml import CONFIG_FILE, read_yaml
from .reader import MANIFEST, UnpackedModel, check_inside, check_name, extract_zip, open_folder

logger = logging.getLogger("v2serve")

_WORKFLOW_MANIFEST = "WAR-INF/MANIFEST.json"
_GRAPH_HANDLER = "v2serve.handlers.ready_made.workflow"
_GRAPH_SETTINGS = {"deviceType": "cpu", "minWorkers": 1}

_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]


class Node(Struct, rename="kebab", frozen=True):
    """A model, or with no `url` a function of the workflow's handler file. The defaults are TorchServe's."""

    url: str | None = None
    min_workers: _Count = 1
    max_workers: _Positive = 1
    batch_size: _Positive = 1
    max_batch_delay: _Count = 50
    retry_attempts: _Count = 1
    timeout_ms: _Positive = 10_000


_SETTINGS = [field.encode_name for field in msgspec.structs.fields(Node) if field.name != "url"]


class _Entry(Struct, rename="camel"):
    workflow_name: str
    spec_file: str
    handler: str = ""


class _Manifest(Struct):
    workflow: _Entry


@dataclass(frozen=True)
class Workflow:
    name: str
    path: Path
    handler: str
    defaults: Node
    nodes: dict[str, Node]
    dag: dict[str, list[str]]
    """The children of each node, as the spec lists them."""

    @property
    def graph_model(self) -> str:
        """The name of the pipeline that runs the graph. A model may have the workflow's own name."""
        return f"{self.name}.workflow"

    def model_of(self, node: str) -> str:
        return f"{self.name}__{node}"

    def open_function(self, node: str, folder: Path) -> UnpackedModel:
        folder.mkdir()
        extract_zip(self.path, folder)
        return _as_model(folder, modelName=self.model_of(node), handler=f"{Path(self.handler).name}:{node}")

    def open_graph(self, folder: Path) -> UnpackedModel:
        steps = {
            name: {
                "model": self.model_of(name),
                "parents": _parents(name, self.dag),
                "retries": node.retry_attempts,
                "timeout": node.timeout_ms / 1000,
            }
            for name, node in self.nodes.items()
        }
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(yaml.safe_dump(_GRAPH_SETTINGS | {"handler": {"nodes": steps}}), "utf-8")
        return _as_model(folder, modelName=self.graph_model, handler=_GRAPH_HANDLER, configFile=CONFIG_FILE)


def read_workflow(path: Path, name: str, scratch: Path) -> Workflow:
    """An empty `name` stands for the manifest's. The archive is unpacked into `scratch`."""
    try:
        extract_zip(path, scratch)
        manifest = json.loads((scratch / _WORKFLOW_MANIFEST).read_bytes())
        entry = msgspec.convert(manifest, _Manifest).workflow
        check_inside(entry.spec_file)
        if not (scratch / entry.spec_file).is_file():
            raise ArchiveError(f"its spec file {entry.spec_file!r} is missing")
        spec = read_yaml(scratch / entry.spec_file, strict=True)
        defaults, models = _read_models(_section(spec, "models", dict[str, Any]))
        listed = _section(spec, "dag", dict[str, list[str | None] | None])
        dag = {
            node: [child for child in children or [] if child and child.strip()] for node, children in listed.items()
        }
        function = Node(max_batch_delay=0, retry_attempts=defaults.retry_attempts, timeout_ms=defaults.timeout_ms)
        nodes = {node: models.get(node, function) for node in _in_order(dag)}
        workflow = Workflow(name or entry.workflow_name, path, entry.handler, defaults, nodes, dag)
        _check_nodes(workflow, scratch)
    except FileNotFoundError:
        raise ArchiveError(f"{path.name} is not a workflow archive: it has no {_WORKFLOW_MANIFEST}") from None
    except OSError as error:
        raise ArchiveError(f"{path.name}: {error.strerror}") from None
    except ArchiveError as error:
        raise ArchiveError(f"{path.name}: {error}") from None
    except ValueError as error:
        raise ArchiveError(f"{path.name}: its {_WORKFLOW_MANIFEST} is damaged: {error}") from None
    for unused in models.keys() - nodes.keys():
        logger.warning("%s: the model %r is not in the dag, so it is not loaded", path.name, unused)
    return workflow


def _section(spec: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in spec:
        raise ArchiveError(f"its spec has no section {key!r}")
    return _converted(spec[key] or {}, kind, key)


def _converted(value: object, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ArchiveError(f"{place}: {error}") from None


def _read_models(section: dict[str, Any]) -> tuple[Node, dict[str, Node]]:
    """As in TorchServe, a setting for all models applies only to those that are listed below it."""
    shared: dict[str, Any] = {}
    models = {}
    for key, value in section.items():
        if key in _SETTINGS:
            shared[key] = value
            continue
        if not isinstance(value, dict) or not value.get("url"):
            _refuse_near_miss(key, "models")
            raise ArchiveError(f"models: {key}: expected a model with a url, or one of {', '.join(_SETTINGS)}")
        for unknown in value.keys() - {"url", *_SETTINGS}:
            _refuse_near_miss(str(unknown), f"models: {key}")
            logger.warning("workflow model %r: ignoring %r, as TorchServe has no such key", key, unknown)
        models[key] = _converted(shared | value, Node, f"models: {key}")
    return _converted(shared, Node, "models"), models


def _refuse_near_miss(key: str, place: str) -> None:
    meant = closest(key, _SETTINGS, 0.8)
    if meant:
        raise ArchiveError(f"{place}: unknown key {key!r}; did you mean {meant!r}?")


def _parents(node: str, dag: dict[str, list[str]]) -> list[str]:
    return [parent for parent, children in dag.items() if node in children]


def _in_order(dag: dict[str, list[str]]) -> list[str]:
    """Every node, each after its parents."""
    try:
        order = list(graphlib.TopologicalSorter(dag).static_order())[::-1]
    except graphlib.CycleError as error:
        raise ArchiveError(f"dag: it has a cycle: {' -> '.join(reversed(error.args[1]))}") from None
    starts = [node for node in order if not _parents(node, dag)]
    if len(starts) != 1:
        raise ArchiveError(f"dag: DAG should have only one start node, and this has {sorted(starts)}")
    return order


def _check_nodes(workflow: Workflow, folder: Path) -> None:
    check_name(workflow.graph_model)
    has_handler = (folder / Path(workflow.handler).name).is_file()
    for name, node in workflow.nodes.items():
        check_name(workflow.model_of(name))
        if node.url is None and not has_handler:
            raise ArchiveError(f"dag: {name!r} is no model, and the handler file {workflow.handler!r} is missing")


def _as_model(folder: Path, **model: str) -> UnpackedModel:
    (folder / MANIFEST).parent.mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps({"runtime": "python", "model": model}), "utf-8")
    return open_folder(folder)
