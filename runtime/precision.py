"""The YAML's `precision`, settled for one model on one device."""

import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from v2serve.common.settings import PRECISIONS, word

from .torch_settings import TorchSettings

logger = logging.getLogger("v2serve")

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_AS_SAVED = {"float16": "fp16", "bfloat16": "bf16", "F16": "fp16", "BF16": "bf16"}


@dataclass
class Precision:
    name: str
    on_gpu: bool = False
    follows_checkpoint: bool = False
    converted: bool = False
    """Whether the whole model is in this precision, so that `forward` needs no autocast."""
    torch_settings: TorchSettings = field(default_factory=TorchSettings)
    """They apply only on a GPU."""

    @classmethod
    def choose(cls, setting: object, on_gpu: bool, model_dir: Path) -> "Precision":
        name = word(setting or "fp32")
        if name not in PRECISIONS:
            raise ValueError(f"precision: expected one of {', '.join(PRECISIONS)}, got {name!r}")
        if not on_gpu:
            if name == "bf16" and not cpu_has_bf16():
                logger.warning("running in fp32: `precision: bf16` needs instructions that this processor lacks")
                return cls("fp32")
            return cls("bf16" if name == "bf16" else "fp32")
        if name == "auto":
            return cls(saved_precision(_saved_dtype(model_dir)), on_gpu=True, follows_checkpoint=True)
        return cls(name, on_gpu=True, torch_settings=TorchSettings(tf32=name == "tf32"))

    @property
    def half(self) -> torch.dtype | None:
        return _HALF_DTYPES.get(self.name)

    @property
    def is_reduced(self) -> bool:
        """Whether it rounds more coarsely than FP32."""
        return self.name != "fp32"


def cpu_has_bf16() -> bool:
    """Without the instructions, torch emulates BF16, which is several times slower than FP32."""
    listing = Path("/proc/cpuinfo")
    return listing.exists() and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(listing.read_text().split())


def saved_precision(dtype: object) -> str:
    return _AS_SAVED.get(str(dtype).removeprefix("torch."), "fp32")


def _saved_dtype(folder: Path) -> object:
    """What a Hugging Face config says, or else what most of the first safetensors file is."""
    if (folder / "config.json").is_file():
        config = json.loads((folder / "config.json").read_bytes())
        if isinstance(config, dict) and (dtype := config.get("dtype") or config.get("torch_dtype")):
            return dtype
    sizes: Counter[str] = Counter()
    for path in sorted(folder.glob("*.safetensors"))[:1]:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for entry in (entry for name, entry in header.items() if name != "__metadata__"):
            sizes[entry["dtype"]] += entry["data_offsets"][1] - entry["data_offsets"][0]
    return max(sizes, key=sizes.__getitem__, default=None)
