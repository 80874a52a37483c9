"""Remakes these samples: tiny random models as transformers saves them, with its outputs.

Run it by hand, with torch and transformers installed. The tests need neither.
"""

from pathlib import Path

import numpy as np
import torch
import transformers as hf

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
GPT2 = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 32}
RESNET = {"embedding_size": 4, "hidden_sizes": [16, 32], "depths": [2, 1], "num_labels": 5}
MODELS = {
    "llama": (
        hf.LlamaForCausalLM,
        {**DECODER, "rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (hf.MistralForCausalLM, {**DECODER, "rope_parameters": LINEAR, "sliding_window": 5}),
    "qwen2": (
        hf.Qwen2ForCausalLM,
        {**DECODER, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3": (hf.Qwen3ForCausalLM, {**DECODER, "tie_word_embeddings": True}),
    "gpt2": (hf.GPT2LMHeadModel, {**GPT2, "bos_token_id": 1, "eos_token_id": 2}),
    "bert": (hf.BertForMaskedLM, SIZES),
    "resnet": (hf.ResNetForImageClassification, RESNET),
}

for name, (kind, options) in MODELS.items():
    torch.manual_seed(0)
    folder, model = Path(__file__).parent / name, kind(kind.config_class(**options)).eval()
    for key, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and key.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.3)
    for key, buffer in model.named_buffers():
        if "running" in key:
            buffer.uniform_(0.5, 1.5)
    model.to(torch.bfloat16 if name == "qwen3" else torch.float32).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    model, ids = kind.from_pretrained(folder, dtype=torch.float32), torch.randint(40, (2, 12))
    with torch.no_grad():
        if name == "bert":
            mask, segments = torch.arange(12) < torch.tensor([[12], [7]]), torch.randint(2, (2, 12))
            inputs, outputs = [ids, mask, segments], model.bert(ids, mask, segments).last_hidden_state
        elif name == "resnet":
            images = torch.randn(2, 19, 16, 3)
            inputs, outputs = [images], model(images.permute(0, 3, 1, 2)).logits
        else:
            inputs, outputs = [ids], model(ids).logits
    inputs = [(x if x.is_floating_point() else x.int()).numpy() for x in inputs]
    np.savez(folder / "expected.npz", *inputs, outputs=outputs.numpy())
