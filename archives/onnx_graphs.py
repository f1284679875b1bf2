"""What packing needs to know of an ONNX model: its files, and whether it takes text, images or plain tensors."""

from pathlib import Path

from v2serve.common.onnx_files import Graph, graph_in, read_graph

from .errors import ArchiveError

_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")


def served_graph(folder: Path) -> Path | None:
    try:
        return graph_in(folder)
    except ValueError as error:
        raise ArchiveError(str(error)) from None


def external_data(file: Path) -> list[str]:
    """Returns the names of the files beside a graph that hold its weights."""
    names = _read(file).external_data
    for name in names:
        if not (file.parent / name).is_file():
            raise ArchiveError(f"{file.name} keeps its weights in {name}, which is missing: put that file beside it")
    return names


def takes_text_or_images(file: Path, folder: Path) -> bool:
    """Whether the folder has the tokenizer or image processor that makes all of the graph's inputs."""
    inputs = set(_read(file).inputs)
    if inputs == {"pixel_values"}:
        return (folder / "preprocessor_config.json").is_file()
    return inputs <= _TEXT_INPUTS and any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _read(file: Path) -> Graph:
    try:
        return read_graph(file)
    except ValueError as error:
        raise ArchiveError(str(error)) from None
