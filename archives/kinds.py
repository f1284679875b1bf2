"""Tells from a model's own files which ready-made kind serves it. It imports no library of models."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from v2serve.common.archive_info import READY_MADE
from v2serve.common.onnx_files import PYTORCH_WEIGHTS
from v2serve.common.saved_models import ADAPTER_CONFIG, is_image_encoder

from .errors import ArchiveError
from .onnx_graphs import served_graph, takes_text_or_images

WEIGHTS = (*PYTORCH_WEIGHTS, ".onnx")
_PIPELINE_ARCHITECTURES = (
    *("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"),
    *("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
)
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SENTENCE_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
_POINTER = b"version https://git-lfs."
_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


class Guess(NamedTuple):
    kind: str
    evidence: str


def is_pretrained(folder: Path) -> bool:
    """Whether transformers or sentence-transformers saved it, even if its files are damaged or some are missing."""
    with suppress(OSError, ArchiveError):
        if (folder / "modules.json").is_file() or (folder / ADAPTER_CONFIG).is_file():
            return True
        if {"model_type", "architectures"} & _read(folder, "config.json").keys():
            return True
    with suppress(OSError):
        return (folder / "config.json").is_file() and any(path.suffix in WEIGHTS for path in folder.iterdir())
    return False


def guess_kind(folder: Path, file: str | None = None) -> Guess:
    """`file` is the model's only file, if it was given as one."""
    if file:
        if Path(file).suffix not in WEIGHTS:
            raise _unknown(f"{file}, as a model's file ends in {', '.join(WEIGHTS)}")
        return Guess("module", f"it is a {Path(file).suffix} file")
    graph = served_graph(folder)
    if not graph:
        return _guess_for_folder(folder)
    with suppress(ArchiveError):
        guess = _guess_for_folder(folder)
        if guess.kind in ("embedding", "rerank", "image", "pipeline") and takes_text_or_images(graph, folder):
            return Guess(guess.kind, f"{guess.evidence}, in {graph.relative_to(folder)}")
    return Guess("module", f"it holds the graph {graph.relative_to(folder)}")


def _guess_for_folder(folder: Path) -> Guess:
    if (folder / "modules.json").is_file():
        saved_as = _read(folder, "config_sentence_transformers.json").get("model_type") or "SentenceTransformer"
        if saved_as not in _SENTENCE_CLASSES:
            raise _unknown(f"a {saved_as}")
        return Guess("rerank" if saved_as == "CrossEncoder" else "embedding", f"it is a {saved_as}")
    config = _read(folder, "config.json")
    if "pretrained_cfg" in config:
        return _guess_for_timm(config)
    if config.get("model_type") or config.get("architectures"):
        return _guess_from_config(config, folder)
    if (folder / ADAPTER_CONFIG).is_file():
        if _read(folder, ADAPTER_CONFIG).get("task_type") != "FEATURE_EXTRACTION":
            raise _unknown("an adapter that is not merged into its base model, unless it is for embedding")
        return Guess("embedding", "it is a PEFT adapter for feature extraction")
    weights = sorted(path.name for path in folder.iterdir() if path.suffix in PYTORCH_WEIGHTS)
    if len(weights) != 1:
        raise _unknown(f"a folder with no config.json of transformers', and {', '.join(weights) or 'no weights'} in it")
    return Guess("module", f"it holds only {weights[0]}")


def adapter_base(folder: Path) -> str:
    """Returns the Hugging Face id or the path of the model that the folder's PEFT adapter adapts."""
    base = _read(folder, ADAPTER_CONFIG).get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise ArchiveError(f"the model's {ADAPTER_CONFIG} names no model: set its base_model_name_or_path")
    return base


def refuse_pointers(files: Iterable[Path]) -> None:
    """Without Git LFS, `git clone` leaves pointers in place of weights. A loader would only call them damaged."""
    weights = [file for file in files if file.suffix in WEIGHTS]
    if weights and all(file.stat().st_size < 1024 and file.read_bytes().startswith(_POINTER) for file in weights):
        raise ArchiveError(f"{weights[0]} is a Git LFS pointer, not the weights: run `git lfs pull` in its folder")


def _guess_for_timm(config: dict[str, Any]) -> Guess:
    """transformers can save such a model too, and then names one of its own two classes."""
    has_no_classes = config.get("num_classes", config.get("num_labels")) == 0
    if has_no_classes or config.get("architectures") == ["TimmWrapperModel"]:
        return Guess("embedding", f"it is timm's {config.get('architecture')}, with no classifier")
    return Guess("image", f"it is timm's {config.get('architecture')}")


def _guess_from_config(config: dict[str, Any], folder: Path) -> Guess:
    listed = config.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    name = architecture or f"{config.get('model_type')} model"
    evidence = f"it is a {name}"
    processor = _read(folder, "preprocessor_config.json") or _read(folder, "processor_config.json")
    is_bare = not architecture or architecture.endswith(("Model", "ForPreTraining", "VisionModelWithProjection"))
    if config.get("model_type") == "whisper" and (not architecture or architecture.endswith(_GENERATIVE)):
        return Guess("speech", evidence)
    if architecture.endswith("ForCTC"):
        return Guess("speech", evidence)
    if "sampling_rate" in processor or "sampling_rate" in processor.get("feature_extractor", ()):
        raise _unknown(f"a {name}, as of models for sound only Whisper and CTC models are followed")
    if architecture.endswith("ForSequenceClassification") and _is_cross_encoder(config):
        return Guess("rerank", f"{evidence} that scores pairs")
    if architecture.endswith(("ForImageClassification", "ForImageClassificationWithTeacher")):
        return Guess("image", evidence)
    if architecture.endswith("ForObjectDetection") and "text_config" not in config:  # others need a text to look for
        return Guess("detection", evidence)
    if architecture.endswith(_PIPELINE_ARCHITECTURES):
        return Guess("pipeline", evidence)
    if architecture.endswith((*_GENERATIVE, "MTModel")):
        return Guess("generation", evidence)
    if is_bare and {"text_config", "vision_config"} <= config.keys():
        return Guess("embedding", f"{evidence}, with towers for text and for images")
    if not is_bare or "text_config" in config or (config.get("is_encoder_decoder") and "Encoder" not in architecture):
        raise _unknown(f"a {name}")
    if processor and (config.get("is_encoder_decoder") or not is_image_encoder(folder)):
        raise _unknown(f"a {name}")
    return Guess("embedding", evidence)


def _is_cross_encoder(config: dict[str, Any]) -> bool:
    """A model with one unnamed score counts as a cross-encoder too, unless it was trained to rate a single text."""
    if any(key in config for key in _CROSS_ENCODER_KEYS):
        return True
    labels = config.get("id2label") or ({"0": "LABEL_0"} if config.get("num_labels") == 1 else {})
    return labels == {"0": "LABEL_0"} and config.get("problem_type") != "regression"


def _read(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        return {}
    try:
        values = json.loads((folder / name).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ArchiveError(f"the model's {name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ArchiveError(f"the model's {name} is not a JSON object")
    return values


def _unknown(what: str) -> ArchiveError:
    return ArchiveError(
        f"no ready-made handler is known for {what}: give --handler your own FILE.py, or one of {', '.join(READY_MADE)}"
    )
