"""Which of a model's files is its ONNX graph, and what that graph holds. Nothing here starts ONNX Runtime."""

import importlib
import json
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PYTORCH_WEIGHTS = (".pt2", ".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".jit", ".ts")
"""The endings of PyTorch's files. Where a model has both, they are served, and not its ONNX."""
# The exact graph comes before its reduced copies.
_PREFERRED = ("model.onnx", "model_fp16.onnx", "model_quantized.onnx")
# These take one scale from the whole of their input, and so from all of a batch's rows.
_BATCH_SCALED = re.compile(r"DynamicQuantize.*|QAttention")


def choose_graph(names: Collection[str]) -> str | None:
    """Takes the paths of all of a model's files. Returns None unless it holds only ONNX."""
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if not graphs or any(name.endswith(PYTORCH_WEIGHTS) and _may_be_the_model(name) for name in names):
        return None
    preferred = [folder + name for name in _PREFERRED for folder in ("", "onnx/") if folder + name in graphs]
    if not preferred and len(graphs) > 1:
        raise ValueError(
            f"the model has several ONNX files ({', '.join(graphs[:5])}): give the one that is to be served"
        )
    return (preferred or graphs)[0]


def _may_be_the_model(name: str) -> bool:
    folder, file = posixpath.split(name)
    if folder.endswith(("_Dense", "_LayerNorm")):  # sentence-transformers runs these after the graph
        return False
    # Voices, a graph's external data and a training's arguments end in .bin too.
    return not file.endswith(".bin") or "pytorch_model" in file or file.startswith("adapter_model")


def graph_in(folder: Path) -> Path | None:
    """The graph of a model's folder or unpacked archive, if that is what it serves."""
    manifest = folder / "MAR-INF" / "MANIFEST.json"
    named = json.loads(manifest.read_bytes())["model"] if manifest.is_file() else {}
    name = named.get("serializedFile")
    if not (name or "modelFile" in named):
        name = choose_graph([path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*"))])
    return folder / name if name and name.endswith(".onnx") else None


@dataclass(frozen=True)
class Graph:
    inputs: list[str]
    outputs: list[str]
    external_data: list[str]
    """The files that hold its weights, from the graph's own folder."""
    scales_by_batch: bool
    is_half: bool


def read_graph(file: Path) -> Graph:
    try:
        onnx = importlib.import_module("onnx")
    except ImportError:
        raise ValueError(
            f"{file.name} needs onnx: install v2serve with its 'onnx' extra (in a clone: pip install '.[onnx]')"
        ) from None
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except importlib.import_module("google.protobuf.message").DecodeError:
        model = None
    if not (model and model.graph.output):
        raise ValueError(f"{file.name} is not an ONNX model, or was cut short: export or copy it again")
    parts = list(_parts(model, onnx))
    tensors = [part for part in parts if isinstance(part, onnx.TensorProto)]
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    for place in places:
        if posixpath.isabs(place) or ".." in place.split("/"):
            raise ValueError(f"{file.name} keeps weights outside its folder, in {place!r}: save them beside it")
    constants = {tensor.name for tensor in model.graph.initializer}
    return Graph(
        [value.name for value in model.graph.input if value.name not in constants],
        [value.name for value in model.graph.output],
        sorted(places),
        any(isinstance(part, onnx.NodeProto) and _BATCH_SCALED.fullmatch(part.op_type) for part in parts),
        any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in tensors),
    )


def _parts(message: Any, onnx: Any) -> Iterator[Any]:
    """Yields every message within, as nodes hold tensors and whole graphs too."""
    yield message
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from _parts(inner, onnx)
