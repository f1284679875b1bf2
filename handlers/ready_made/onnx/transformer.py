"""A transformers model that was exported to ONNX, in the place of the model itself. The handlers see no difference."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from v2serve.batching.fast_paths import passes_check, require_same

from .session import DATATYPES, Session

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "INT64": torch.int64, "INT32": torch.int32, "BOOL": torch.bool}
_KNOWN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "pixel_values"}
_FIRST_OUTPUTS = ("last_hidden_state", "logits", "start_logits", "image_embeds", "sentence_embedding")
_USUAL_NAMES = {"token_embeddings": "last_hidden_state"}


class OnnxTransformer(transformers.PreTrainedModel):  # type: ignore[misc]
    def __init__(self, config: Any, file: Path, purpose: str, dtype: torch.dtype, device: torch.device) -> None:
        config._attn_implementation = "eager"
        super().__init__(config)
        if dtype != torch.float32:
            raise ValueError("an ONNX graph runs in the types that it was saved with: remove the setting `precision`")
        self._session, self._device = Session(file, device), device
        inputs, outputs = self._session.inputs, self._session.outputs
        named = {_USUAL_NAMES.get(name, name): name for name in outputs}
        self.output_names = {name: named[name] for name in (*_FIRST_OUTPUTS, *named) if name in named}
        """The graph's name for each of transformers' names, in the order of transformers' outputs."""
        is_usual = inputs.keys() <= _KNOWN_INPUTS and next(iter(self.output_names)) in _FIRST_OUTPUTS
        ids = inputs.get("input_ids")
        if not is_usual or "generat" in purpose or (ids and isinstance(ids.shape[-1], int)):
            shapes = {name: value.shape for name, value in inputs.items()}
            raise ValueError(
                f"{file.name}, from {shapes} to {list(outputs)}, cannot do {purpose}: "
                "to send the graph its own tensors, give --handler module"
            )
        self._dtypes = {name: _DTYPES[DATATYPES[value.type]] for name, value in inputs.items()}
        has_free_rows = not any(isinstance(value.shape[0], int) for value in inputs.values())
        self._takes_batches = (
            has_free_rows and not self._session.graph.scales_by_batch and passes_check("batches", self._check_batch)
        )

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def forward(self, **given: Any) -> Any:
        inputs = {name: self._input(name, given).to(dtype) for name, dtype in self._dtypes.items()}
        results = self._run(inputs) if self._takes_batches else self._run_each_row(inputs, given.get("attention_mask"))
        return transformers.utils.ModelOutput(**{name: result.to(self._device) for name, result in results.items()})

    def _input(self, name: str, given: dict[str, Any]) -> Any:
        """Makes up what transformers' own model would assume."""
        if given.get(name) is not None:
            return given[name]
        ids = given["input_ids"]
        if name == "position_ids":
            return torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return torch.full_like(ids, int(name == "attention_mask"))

    def _run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        results = self._session.run(inputs, list(self.output_names.values()))
        return {name: torch.from_numpy(results[theirs]).float() for name, theirs in self.output_names.items()}

    def _run_each_row(self, inputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        """No row sees another, or its own padding, which is on the right."""
        count, width = next(iter(inputs.values())).shape[:2]
        lengths = [width] * count if mask is None else mask.sum(1).tolist()
        rows = [
            self._run({name: value[n, None, :end] for name, value in inputs.items()}) for n, end in enumerate(lengths)
        ]
        joined = {}
        for name in self.output_names:
            results = [row[name][0] for row in rows]
            joined[name] = torch.nn.utils.rnn.pad_sequence(results, batch_first=True)
            is_by_token = rows[0][name].ndim > 2 or name in ("start_logits", "end_logits")
            if mask is not None and is_by_token:
                filler = joined[name].new_zeros(count, width - max(lengths), *joined[name].shape[2:])
                joined[name] = torch.cat([joined[name], filler], 1)
        return joined

    def _check_batch(self) -> None:
        generator = torch.Generator().manual_seed(0)
        given: dict[str, Tensor] = {}
        if "pixel_values" in self._dtypes:
            stated = self._session.inputs["pixel_values"].shape[1:]
            side = getattr(self.config, "image_size", None) or 224
            usual = (getattr(self.config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
            shape = [size if isinstance(size, int) else other for size, other in zip(stated, usual, strict=True)]
            given["pixel_values"] = torch.randn(2, *shape, generator=generator)
        else:
            given["input_ids"] = torch.randint(5, 20, (2, 7), generator=generator)
        inputs = {name: self._input(name, given).to(dtype) for name, dtype in self._dtypes.items()}
        require_same(self._run(inputs), self._run_each_row(inputs, None), 2e-2 if self._session.graph.is_half else 1e-4)
