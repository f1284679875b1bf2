"""A sentence-transformers model, run without that library: its transformer, and the modules after it."""

import inspect
from pathlib import Path
from typing import Any

import torch

from v2serve.handlers.ready_made.pretrained import load_model, read_config

from .packed_encoder import Attention, TokenRows, encode_packed
from .sentence_files import NeedsLibrary, SavedSettings
from .sentence_layers import LAST_LOGITS, SCORES, SENTENCE, TOKENS, Layer, LogitScore, Normalize, Pooling, load_layers
from .sentence_texts import SentenceTexts

# Each of the library's tasks has a class, an output that is read, and a name for that feature.
_TASKS = {
    "feature-extraction": ("AutoModel", "last_hidden_state", TOKENS),
    "sequence-classification": ("AutoModelForSequenceClassification", "logits", SCORES),
    "text-generation": ("AutoModelForCausalLM", "logits", LAST_LOGITS),
}
_ENCODER_ALONE = ("t5", "mt5", "umt5", "t5gemma")


class SentenceModel(torch.nn.Module):
    """An embedding model, or with `is_cross` a cross-encoder. A last normalisation is left to the caller."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, is_cross: bool) -> None:
        super().__init__()
        self.saved = saved = SavedSettings(folder, "CrossEncoder" if is_cross else "SentenceTransformer")
        layers = load_layers(saved.modules)
        self._result = SCORES if is_cross else SENTENCE
        self._load_transformer(saved, dtype, device, is_cross)
        self.texts = SentenceTexts(saved, self.transformer, is_cross)
        self.tokenizer = self.texts.tokenizer

        if self._feature == TOKENS and not any(isinstance(layer, Pooling) for layer in layers):
            if not saved.is_plain:
                raise ValueError("the model's modules.json names no Pooling module: add one, and save the model again")
            layers.append(Pooling({}))
        if self._feature == LAST_LOGITS and saved.is_plain:
            yes, no = self.tokenizer.convert_tokens_to_ids(["yes", "no"])
            if {yes, no} & {None, self.tokenizer.unk_token_id}:
                raise ValueError("a language model ranks by its tokens 'yes' and 'no', and this one lacks them")
            layers.append(LogitScore({"true_token_id": yes, "false_token_id": no}))
        self._check_features(layers)
        last = layers[-1] if layers else None
        self.normalizes = isinstance(last, Normalize) and last.source == last.target == SENTENCE == self._result
        self.layers = torch.nn.ModuleList(layers[:-1] if self.normalizes else layers)
        self.skips_prompt = any(isinstance(layer, Pooling) and not layer.includes_prompt for layer in layers)

    def _load_transformer(self, saved: SavedSettings, dtype: torch.dtype, device: torch.device, is_cross: bool) -> None:
        config = read_config(saved.root, **saved.arguments("config_kwargs"))
        kind = (config.architectures or [""])[0]
        modalities = saved.settings.get("modality_config", {})
        if hasattr(config, "vision_config") and not is_cross and (saved.is_plain or "image" in modalities):
            raise NeedsLibrary("towers for text and for images")
        task = saved.settings.get("transformer_task", "feature-extraction")
        if is_cross and saved.is_plain:
            task = "text-generation" if kind.endswith("ForCausalLM") else "sequence-classification"
        elif not (is_cross or saved.modules or "modality_config" in saved.settings) and (
            config.is_encoder_decoder or kind.endswith(("Classification", "CausalLM", "LMHeadModel"))
        ):
            raise ValueError(
                f"a {kind} is not an embedding model: choose one from sentence-transformers, or another handler"
            )
        if task not in _TASKS:
            raise NeedsLibrary(f"the transformer_task {task!r}")
        auto_class, self._output, self._feature = _TASKS[task]
        if modalities:
            way = modalities.get("message") or modalities.get("text") or {}
            readable = ("last_hidden_state", "pooler_output") if auto_class == "AutoModel" else ("logits",)
            if way.get("method") != "forward" or way.get("method_output_name") not in readable:
                raise NeedsLibrary(f"the modality_config {modalities}")
            self._output, self._feature = way["method_output_name"], saved.settings["module_output_name"]
        if auto_class == "AutoModel" and config.model_type in _ENCODER_ALONE:
            auto_class, config.is_encoder_decoder = "AutoModelForTextEncoding", False
        elif auto_class == "AutoModel" and config.is_encoder_decoder and config.model_type not in ("bart", "mbart"):
            raise NeedsLibrary(f"the encoder of a {kind}")
        if hasattr(config, "use_cache"):
            config.use_cache = False
        if task == "sequence-classification" and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = -1  # with no pad token, a decoder refuses two rows
        unused = ("pooler.",) if self._output == "last_hidden_state" else ()
        purpose = "reranking" if is_cross else "embedding"
        self.transformer = load_model(auto_class, saved.root, purpose, unused, dtype, config, device)
        if unused and "add_pooling_layer" in inspect.signature(type(self.transformer)).parameters:
            self.transformer.pooler = None  # its result is never read
        if saved.is_plain and SENTENCE in getattr(self.transformer, "output_names", ()):
            self._output = self._feature = SENTENCE  # an ONNX graph may hold its pooling
        if hasattr(self.transformer, "get_text_features"):
            raise NeedsLibrary(f"a {kind}, whose text is one of several towers")
        self._has_head = self._output == "logits" and self._feature != LAST_LOGITS
        self.can_pack = self._output == "last_hidden_state" or self._has_head

    def _check_features(self, layers: list[Layer]) -> None:
        features = {self._feature}
        for layer in layers:
            if layer.source not in features:
                raise NeedsLibrary(f"a {type(layer).__name__} module that reads {layer.source!r}")
            features.add(layer.target)
        if self._result not in features:
            raise NeedsLibrary(f"modules that give {sorted(features)} and no {self._result!r}")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: Any = None, skipped: Any = None) -> Any:
        """The rows are padded on the right. `skipped` is the length of each one's prompt."""
        inputs = {"input_ids": ids, "attention_mask": mask} | ({} if types is None else {"token_type_ids": types})
        rows = TokenRows.padded(mask.bool())
        if self._feature == LAST_LOGITS:
            return self.pool(self._last_logits(inputs, rows), rows)
        values = self.transformer(**inputs)[self._output]
        return self.pool(values.flatten(0, -2), rows, skipped)

    def packed(self, attend: Attention, ids: torch.Tensor, rows: TokenRows, types: Any, skipped: Any) -> Any:
        encoder = self.transformer.base_model
        values = encode_packed(encoder, attend, ids, rows, types, only_firsts=self._has_head)
        if self._has_head:
            values = self.transformer.classifier(encoder.pooler(values[:, None]))
        return self.pool(values, rows, skipped)

    def pool(self, values: torch.Tensor, rows: TokenRows, skipped: Any = None) -> Any:
        """Runs the modules in FP32, whatever the transformer's precision."""
        features = {self._feature: values.float()}
        for layer in self.layers:
            if isinstance(layer, Pooling):
                pooled = rows if skipped is None or layer.includes_prompt else rows.without_first(skipped)
                features[SENTENCE] = layer(features[TOKENS], pooled)
            elif isinstance(layer, Layer):
                features[layer.target] = layer(features[layer.source])
        return features[self._result]

    def _last_logits(self, inputs: dict[str, torch.Tensor], rows: TokenRows) -> Any:
        """The head is given each row's last token alone: logits for all would take gigabytes."""

        def only_lasts(head: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return arguments[0].flatten(0, 1)[rows.starts + rows.lengths - 1, None]

        with self.transformer.get_output_embeddings().register_forward_pre_hook(only_lasts):
            return self.transformer(**inputs).logits[:, 0]
