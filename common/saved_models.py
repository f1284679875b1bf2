"""Facts about a Hugging Face folder on which `pack` and the ready-made handlers must agree."""

import json
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_BASE = "base_model"
"""The folder, beside a PEFT adapter, into which `pack` puts the model that it adapts."""


def is_image_encoder(folder: Path) -> bool:
    """Whether transformers or timm saved it, and it reads images but no text."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):  # the load says what is wrong with the file
        return False
    if (folder / "modules.json").is_file() or config.keys() & {"vocab_size", "text_config"}:
        return False
    has_processor = any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json"))
    return has_processor or "pretrained_cfg" in config
