"""Writes a Llama checkpoint that has a byte-level vocabulary as an FP32 file for llama.cpp. Arguments: model, file."""

import json
import sys

import gguf
import torch
import transformers

name, path = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer, config = transformers.AutoTokenizer.from_pretrained(name), model.config
file = gguf.GGUFWriter(path, "llama")
file.add_file_type(gguf.LlamaFileType.ALL_F32)
file.add_context_length(config.max_position_embeddings)
file.add_embedding_length(config.hidden_size)
file.add_feed_forward_length(config.intermediate_size)
file.add_block_count(config.num_hidden_layers)
file.add_head_count(config.num_attention_heads)
file.add_head_count_kv(config.num_key_value_heads)
file.add_layer_norm_rms_eps(config.rms_norm_eps)
file.add_rope_freq_base(config.rope_parameters["rope_theta"])

file.add_tokenizer_model("gpt2")
file.add_tokenizer_pre("smollm")
file.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
file.add_token_types([kinds[token in tokenizer.added_tokens_decoder] for token in range(config.vocab_size)])
file.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
file.add_eos_token_id(tokenizer.eos_token_id)
file.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for key, weight in model.named_parameters():
    if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and transformers halves
        weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    file.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
file.write_header_to_file()
file.write_kv_data_to_file()
file.write_tensors_to_file()
file.close()
