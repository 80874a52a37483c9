"""Model folders and GGUF files for tests, made from the samples that transformers wrote."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

SAMPLES = Path(__file__).parent / "samples"
SPECIALS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# A byte-level vocabulary spells the 68 bytes that do not print with the characters from 256 on.
TOKENS = SPECIALS + [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]]


def sample(name):
    """A sample's config and tensors."""
    folder = SAMPLES / name
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def expected(name):
    """A sample's inputs, and what transformers makes of them."""
    with np.load(SAMPLES / name / "expected.npz") as file:
        return [file[key] for key in file if key != "outputs"], file["outputs"]


def write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: np.ascontiguousarray(value) for name, value in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def byte_tokenizer():
    """A `tokenizer.json` with a token for each byte, so that most characters take several."""
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True, **exact} for i, text in enumerate(SPECIALS)
        ],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(TOKENS)}, "merges": []},
    }


def talker(name="llama"):
    """A sample with the byte tokenizer's vocabulary. Its likeliest tokens are always small letters."""
    config, tensors = sample(name)
    rng = np.random.default_rng(0)
    is_letter = np.array([len(text) == 1 and "a" <= text <= "z" for text in TOKENS])
    embedding, head = rng.normal(size=(2, len(TOKENS), 16)).astype(np.float32)
    tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head * is_letter[:, None]}
    return config | {"vocab_size": len(TOKENS), "max_position_embeddings": 64, "eos_token_id": 1}, tensors


def write_talker(folder, name="llama"):
    write_folder(folder, *talker(name))
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_gguf(path, config, tensors, metadata=(), quantize=None):
    """Converts as llama.cpp does, with the `gguf` package's own names and writer."""
    family = config["model_type"].replace("mistral", "llama")
    rope, head_width = config["rope_parameters"], config["head_dim"]
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    for key, value in dict(metadata).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    if rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_factors(rope, head_width))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for stored, value in tensors.items():
        name, value = names.get_name(stored, try_suffixes=(".weight", ".bias")), value.astype(np.float32)
        if family == "llama" and (".q_proj." in stored or ".k_proj." in stored):
            pairs = np.arange(head_width).reshape(2, -1).T.ravel()
            value = value[np.concatenate([start + pairs for start in range(0, len(value), head_width)])]
        if quantize and value.ndim == 2:
            writer.add_tensor(name, gguf.quantize(value, quantize), raw_dtype=quantize)
        else:
            writer.add_tensor(name, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_vocabulary():
    """The byte tokenizer, as GGUF metadata."""
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3 if text in SPECIALS else 1 for text in TOKENS],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def _llama3_factors(rope, head_width):
    context, factors = rope["original_max_position_embeddings"], []
    for channel in range(0, head_width, 2):
        wavelength = 2 * np.pi * rope["rope_theta"] ** (channel / head_width)
        smooth = (context / wavelength - rope["low_freq_factor"]) / (
            rope["high_freq_factor"] - rope["low_freq_factor"]
        )
        factors.append(
            1
            if smooth > 1
            else rope["factor"]
            if smooth < 0
            else 1 / ((1 - smooth) / rope["factor"] + smooth)
        )
    return np.float32(factors)
