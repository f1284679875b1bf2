"""What sentence-transformers saves beside a model. A setting is followed, has no effect, or needs that library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from v2serve.common.archive_info import INFO_FILE
from v2serve.common.saved_models import ADAPTER_CONFIG
from v2serve.handlers.ready_made.pretrained import find_custom_class, read_json

_SETTINGS_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_NAMES = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}
_FOLLOWED = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("processing_kwargs", *_OLD_NAMES.values()),
}
# The first two choose how a result is computed, and the others affect only encode_query and encode_document.
_NO_EFFECT = {"unpad_inputs", "backend", "query_length", "document_length", "query_expansion"}
_HUB_ARGUMENTS = {"trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only"}
_LOAD_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "use_safetensors", "device_map"}
_USUAL_PROCESSING = {"truncation": (True, "longest_first"), "padding": (True, "longest"), "return_tensors": ("pt",)}


class NeedsLibrary(Exception):
    """Only sentence-transformers itself can run the model. The message says what the model has."""


class SavedSettings:
    """`model_type` is the library's class that would load it: SentenceTransformer or CrossEncoder."""

    def __init__(self, folder: Path, model_type: str) -> None:
        listed = read_json(folder / "modules.json") or []
        self.general = read_json(folder / "config_sentence_transformers.json") if listed else {}
        found = self.general.get("model_type", "SentenceTransformer")
        if listed and model_type == "SentenceTransformer" and found in ("SparseEncoder", "MultiVectorEncoder"):
            raise NeedsLibrary(f"the modules of a {found}")
        if listed and found != model_type:
            if model_type != "CrossEncoder" or found != "SentenceTransformer":
                cure = "the rerank handler" if found == "CrossEncoder" else "a handler of your own"
                raise ValueError(f"the model is a {found}, not a {model_type}: serve it with {cure}")
            listed, self.general = [], {}  # the library also ignores them, and looks for a classifier
        self.is_plain = not listed
        (first, self.root), *self.modules = [_module(folder, entry) for entry in listed] or [("Transformer", folder)]
        if first != "Transformer":
            raise NeedsLibrary(f"a {first} module in the place of a Transformer")

        if (self.root / ADAPTER_CONFIG).is_file():
            raise NeedsLibrary("a PEFT adapter")
        if find_custom_class(self.root):
            raise NeedsLibrary("code of its own")

        files = (read_json(self.root / f"sentence_{name}_config.json") for name in _SETTINGS_FILES if listed)
        stored: dict[str, Any] = next(filter(None, files), {})
        self.settings = {_OLD_NAMES.get(key, key): value for key, value in stored.items() if value is not None}
        _refuse_others(self.settings, _FOLLOWED | _NO_EFFECT, "")
        _refuse_others(self.arguments("model_kwargs"), _LOAD_ARGUMENTS, "model_kwargs.")
        processing = self.settings.get("processing_kwargs", {})
        self.template_arguments: dict[str, Any] = dict(processing.get("chat_template") or {})
        size_keys = self.template_arguments.keys() & {*_USUAL_PROCESSING, "max_length"}
        sizes = {key: self.template_arguments.pop(key) for key in size_keys}
        given = {**(processing.get("text") or {}), **(processing.get("common") or {}), **sizes}
        self.processing = {key: value for key, value in given.items() if value not in _USUAL_PROCESSING.get(key, ())}
        _refuse_others(self.processing, {"max_length", "add_special_tokens", "logits_to_keep"}, "processing_kwargs.")

    def arguments(self, name: str) -> dict[str, Any]:
        return {key: value for key, value in self.settings.get(name, {}).items() if key not in _HUB_ARGUMENTS}


def _refuse_others(settings: Mapping[str, Any], known: set[str], section: str) -> None:
    if unknown := sorted(settings.keys() - known):
        raise NeedsLibrary(f"the setting {section}{unknown[0]} = {settings[unknown[0]]!r}")


def _module(folder: Path, listed: Mapping[str, Any]) -> tuple[str, Path]:
    if not listed["type"].startswith("sentence_transformers."):
        raise NeedsLibrary(f"a module with code of its own, {listed['type']}")
    if Path(listed["path"]).is_absolute() or ".." in Path(listed["path"]).parts:
        raise ValueError(f"modules.json: expected a path within the model's folder, got {listed['path']!r}")
    if Path(listed["path"]).parts and (folder / listed["path"] / INFO_FILE).exists():  # it could claim to be trusted
        raise ValueError(f"{listed['path']} holds a {INFO_FILE}, which only `pack` writes: remove it")
    return listed["type"].rpartition(".")[2], folder / listed["path"]
