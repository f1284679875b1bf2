"""Small models with random weights, where no result needs to mean anything."""

import io
import itertools
import json
import string
from functools import cache

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from v2serve.archives.hub import download

RESNET = "microsoft/resnet-50"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@cache
def from_the_hub(model):
    """Its folder in the cache."""
    return str(download(model)[0])


@cache
def _tokenizer_of(model):
    """To be saved, never changed."""
    return transformers.AutoTokenizer.from_pretrained(model)


def letter_tokenizer(**options):
    """As BERT's, with a token for each letter: it loads in a moment, and most words have several tokens."""
    letters = string.ascii_letters + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "no", "the", *".,:?", *letters]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *(f"##{letter}" for letter in letters)])}
    return transformers.BertTokenizer(vocabulary, **{"do_lower_case": False, **options})


def tiny_text_model(folder, head, tokenizer=None, **config):
    """`head` is a class of transformers', of any architecture that takes BERT's names for its sizes."""
    torch.manual_seed(0)
    tokenizer, kind = tokenizer or letter_tokenizer(), getattr(transformers, head)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 48}
    kind(kind.config_class(**{**sizes, "initializer_range": 0.5, **config})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_bert(folder, head, **config):
    torch.manual_seed(0)
    tokenizer = _tokenizer_of(SST2)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = getattr(transformers, head)(transformers.BertConfig(**sizes, initializer_range=0.5, **config)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_causal(folder, architecture):
    torch.manual_seed(0)
    tokenizer = _tokenizer_of("distilbert/distilgpt2")
    shared = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2}
    shared |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    sizes = {
        "Mamba": {"state_size": 4, "initializer_range": 0.5, "tie_word_embeddings": False},
        "Rwkv": {},
        "GPT2": {"n_head": 2, "n_positions": 32, "initializer_range": 0.5},
    }[architecture]
    transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{architecture}Config")(**shared, **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_resnet(folder, **processing):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels(*"abcdef"))
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    as_resnet_50 = {"size": {"shortest_edge": 224}, "crop_pct": 0.875, "resample": Image.Resampling.BICUBIC}
    as_resnet_50 |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    transformers.ConvNextImageProcessorPil(**as_resnet_50 | processing).save_pretrained(folder)
    return str(folder)


def tiny_ctc(folder, architecture="Wav2Vec2", **config):
    torch.manual_seed(0)
    vocabulary = {piece: id for id, piece in enumerate(["<pad>", "<unk>", "|", *string.ascii_uppercase[:5]])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": len(vocabulary), "initializer_range": 0.5, "output_hidden_size": 16}
    extractor = transformers.SeamlessM4TFeatureExtractor()
    if architecture != "Wav2Vec2Bert":
        sizes |= {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
        extractor = transformers.Wav2Vec2FeatureExtractor()
    kind = getattr(transformers, f"{architecture}ForCTC")
    kind(kind.config_class(**sizes | config)).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    extractor.save_pretrained(folder)
    return str(folder)


def tiny_whisper(folder):
    """It has a token for each letter, knows two languages, and writes a few tokens for each window."""
    torch.manual_seed(0)
    roles = ("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps")
    specials = [f"<|{role}|>" for role in roles]
    vocabulary = {piece: id for id, piece in enumerate([*string.ascii_letters, "Ġ", *specials])}
    id_of = {role: vocabulary[special] for role, special in zip(roles, specials, strict=True)}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), id_of["endoftext"])
    tokens |= {"decoder_start_token_id": id_of["startoftranscript"]}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary), d_model=16, init_std=0.5, begin_suppress_tokens=None, **sizes, **tokens
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_new_tokens=6,
        num_beams=2,
        suppress_tokens=[id_of[role] for role in roles[1:]],
        is_multilingual=True,
        no_timestamps_token_id=id_of["notimestamps"],
        lang_to_id={f"<|{code}|>": id_of[code] for code in ("en", "de")},
        task_to_id={task: id_of[task] for task in ("translate", "transcribe")},
    )
    model.save_pretrained(folder)
    transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=specials[1:]).save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return str(folder)


def picture(width, height, seed):
    blobs = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def labels(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def sentencepiece_tokenizer():
    """As Llama's: a space belongs to the word after it and is dropped at the start, and unknown text becomes bytes."""
    words = ["▁the", "▁cat", "▁sat", "▁on", "▁a", "▁mat", "▁", ".", *"abcehmnost"]
    pieces = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "extra_special_tokens": ["<|end|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def tiny_decoder(folder, architecture="Llama", says=None, **config):
    """With `says`, it goes on from each of that text's tokens to the next."""
    torch.manual_seed(0)
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = "<s>{% for message in messages %}{{ message.content }}{% endfor %}"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.3, "tie_word_embeddings": False}
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{architecture}Config")(**sizes | config)
    )
    if says:
        ids, weights = tokenizer(says).input_ids, model.state_dict()
        for name in (name for name in weights if "norm" not in name):
            weights[name].zero_()
        for place, (token, following) in enumerate(itertools.pairwise(ids)):
            weights["model.embed_tokens.weight"][token, place] = weights["lm_head.weight"][following, place] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
