"""Real architectures with random weights, and made-up texts and photographs. None needs a download."""

import io
import json
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

# Each word is one token.
WORDS = ("the", "a", "of", "city", "river", "music", "people", "small", "write", "garden", "open", "night", "story")
TINY_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_RESNET = {"embedding_size": 16, "hidden_sizes": [16], "depths": [1]}
# These are the settings of microsoft/resnet-50.
_PROCESSING = {
    "image_processor_type": "ConvNextImageProcessor",
    "size": {"shortest_edge": 224},
    "crop_pct": 0.875,
    "resample": 3,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


def bert(folder: Path, sizes: dict[str, int], tokenizer: Any = None) -> Path:
    """Saves a BERT-base whose config is changed by `sizes`."""
    torch.manual_seed(0)
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).save_pretrained(folder)
    (tokenizer or transformers.BertTokenizer(words, model_max_length=256)).save_pretrained(folder)
    return folder


def word_tokenizer(size: int) -> Any:
    words = list(dict.fromkeys([*WORDS, *(f"w{number}" for number in range(size))]))[:size]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[-1]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def resnet(folder: Path, sizes: dict[str, Any]) -> Path:
    """Saves a ResNet-50 whose config is changed by `sizes`."""
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    for name, weight in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):  # This keeps the activations within FP16's range.
            torch.nn.init.constant_(weight, 0.1)
    model.save_pretrained(folder)
    return _with_processor(folder)


def patch_classifier(folder: Path) -> Path:
    """Saves a one-layer ViT, whose forward costs far less than decoding its image."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(patch_size=56, num_labels=1000, **TINY_BERT)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    return _with_processor(folder)


def _with_processor(folder: Path) -> Path:
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSING))
    return folder


def jpeg(seed: int) -> bytes:
    """Returns a grainy picture of 500 by 375 and about 70 kB, like a photograph from ImageNet."""
    random, file = np.random.default_rng(seed), io.BytesIO()
    smooth = Image.fromarray(random.integers(256, size=(9, 12, 3), dtype=np.uint8)).resize((500, 375))
    grainy = np.asarray(smooth) + random.normal(0, 10, (375, 500, 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def texts(count: int = 192) -> list[str]:
    """The lengths are log-normal, with a median of 20 tokens, 5% over 150 and none over 256."""
    random = np.random.default_rng(0)
    lengths = NormalDist(np.log(20), np.log(150 / 20) / 1.645)
    tokens = [min(256, max(3, round(np.exp(lengths.inv_cdf((n + 0.5) / count))))) for n in range(count)]
    return [" ".join(random.choice(WORDS, length - 2)) for length in random.permutation(tokens)]
