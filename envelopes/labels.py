"""The names of a model's classes. A file that could give a class another's name is refused."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .datatypes import FLOATS
from .signature import Spec

# Triton's usual file, with a label on each line, and TorchServe's.
_LINES, _BY_INDEX = "labels.txt", "index_to_name.json"
LABEL_FILES = (_LINES, _BY_INDEX)
_NUMBERED = re.compile(r"(\d{1,9})[\s:,;]+\S")
_HEADING = re.compile(r"#\s.*|((id|index)\W+)?(labels?|class(es)?|names?|categor(y|ies))([ _]?names?)?:?", re.I)


class Labels(NamedTuple):
    file: str
    names: list[str]

    def require_count(self, classes: int, of: str) -> None:
        if len(self.names) != classes:
            raise ValueError(
                f"{self.file} has {len(self.names)} labels, but {of} has {classes} classes: "
                "give one label for each class, in order, with no heading"
            )


def read_labels(folder: Path) -> Labels | None:
    """Raises ValueError if the folder's files are unclear, or disagree with each other or with its config.json."""
    found = [_read(folder / name) for name in LABEL_FILES if (folder / name).is_file()]
    if not found:
        return None
    labels, *others = found
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # it may be any library's config.json
        configured = _in_order(list(json.loads((folder / "config.json").read_bytes())["id2label"].items()))
        if len(configured) == len(labels.names) and not _are_placeholders(configured):
            others.append(Labels("the id2label of config.json", configured))
    for other in others:
        _require_agreement(labels, other)
    return labels


def check_labels(folder: Path, outputs: Mapping[str, Spec], batched: bool) -> None:
    """`pack` checks the labels, but only if every output is plainly a score for each class."""
    shapes = {name: spec.shape[int(batched) :] for name, spec in outputs.items() if spec.datatype in FLOATS}
    counts = {name: shape[0] for name, shape in shapes.items() if len(shape) == 1 and shape[0] > 1}
    if not counts or len(counts) != len(outputs):
        return
    labels = read_labels(folder)
    if labels:
        name = min(counts, key=lambda name: abs(counts[name] - len(labels.names)))
        labels.require_count(counts[name], f"the output {name!r}")


def name_classes(id2label: Mapping[int, str], folder: Path) -> dict[int, str]:
    """Checks a transformers model's `id2label`. If that names no class, the folder's label file does."""
    try:
        names = _in_order([(number, str(name)) for number, name in id2label.items()])
    except ValueError as error:
        raise ValueError(f"the id2label of config.json cannot be used: {error}") from None
    labels = read_labels(folder)
    if labels:
        labels.require_count(len(names), "the model")
        if _are_placeholders(names):
            names = labels.names
    return dict(enumerate(names))


def _in_order(pairs: Sequence[tuple[Any, Any]]) -> list[str]:
    """The names in pairs of a class's number and its name. Each number from 0 up must be there once."""
    names: dict[int, str] = {}
    for number, given in pairs:
        name = given[-1] if isinstance(given, list) and given else given  # ImageNet's has ["n01440764", "tench"]
        if not (str(number).strip().isdecimal() and isinstance(name, str) and name.strip()):
            raise ValueError(f'expected a number and a name, like "0": "cat", got {number!r}: {given!r}')
        if int(number) in names:
            raise ValueError(f"class {int(number)} is named twice")
        names[int(number)] = name
    for number in range(len(names)):
        if number not in names:
            raise ValueError(f"class {number} has no name: number the classes from 0, with no gaps")
    return [names[number] for number in range(len(names))]


def _are_placeholders(names: Sequence[str]) -> bool:
    """Whether they are what transformers makes up for a model that names no classes."""
    return all(name == f"LABEL_{number}" for number, name in enumerate(names))


def _read(file: Path) -> Labels:
    saved = file.read_bytes()
    try:
        text = saved.decode(json.detect_encoding(saved))  # UTF-8 or UTF-16, with or without a byte order mark
        return Labels(file.name, _from_lines(text) if file.name == _LINES else _from_json(text))
    except UnicodeError:
        raise ValueError(f"{file.name} cannot be read as labels: save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{file.name} cannot be read as labels: {error}") from None


def _from_lines(text: str) -> list[str]:
    names = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    if "" in names:
        raise ValueError(f"line {names.index('') + 1} is blank: delete it, or name its class")
    if _HEADING.fullmatch(names[0]):
        raise ValueError(f"line 1, {names[0]!r}, looks like a heading: delete it, or if it is a class, use {_BY_INDEX}")
    numbers = [int(found[1]) for found in map(_NUMBERED.match, names) if found]
    if numbers != sorted(numbers) == list(range(len(names))):
        raise ValueError("its lines are numbered, but out of order: put class 0 on the first line, and so on")
    return names


def _from_json(text: str) -> list[str]:
    saved = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated key
    if isinstance(saved, tuple):
        saved = dict(saved).get("object_type_names", saved)  # TorchServe's older form
    if isinstance(saved, tuple):
        return _in_order(saved)
    if isinstance(saved, list):
        return _in_order(list(enumerate(saved)))
    raise ValueError('expected an object like {"0": "cat", "1": "dog"}, or a list of names')


def _require_agreement(first: Labels, second: Labels) -> None:
    """Lists of ImageNet's classes spell them differently: `tench` agrees with `Tench, Tinca tinca`."""

    def spellings(name: str) -> set[str]:
        return {re.sub(r"[\s_-]+", " ", part).strip().casefold() for part in name.split(",")}

    second.require_count(len(first.names), first.file)
    for number, (one, other) in enumerate(zip(first.names, second.names, strict=True)):
        if not (spellings(one) <= spellings(other) or spellings(other) <= spellings(one)):
            raise ValueError(
                f"class {number} is {one!r} in {first.file}, but {other!r} in {second.file}: correct or remove one"
            )
