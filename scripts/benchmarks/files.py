"""The models and text that rows share, and the cache of files that are made from them."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from .harness import Options, Skip

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
RESNET18 = "timm/resnet18.a1_in1k"
RESNET50 = "timm/resnet50.a1_in1k"


def download(model: str, name: str) -> Path:
    """A file of a hub model. One that is here already costs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    held = try_to_load_from_cache(model, name)
    return Path(held if isinstance(held, str) else hf_hub_download(model, name))


def model_folder(model: str) -> Path:
    download(model, "config.json")
    return download(model, "model.safetensors").parent


def cached(options: Options, name: str, write: Callable[[Path], object]) -> Path:
    """The cache's file of that name, which `write` makes if it is missing."""
    path = options.cache / name
    if not path.exists():
        options.cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{name}")
        try:
            write(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def gtcrn_files(options: Options) -> tuple[Path, Path]:
    """GTCRN's checkpoint, and its authors' hand-streamed ONNX model."""
    names = ("model_trained_on_dns3.tar", "gtcrn_stream.onnx")
    if options.gtcrn is None or not all((options.gtcrn / name).exists() for name in names):
        raise Skip(
            f"pass --gtcrn a folder with {' and '.join(names)}; docs/benchmarks.md says where they are"
        )
    return options.gtcrn / names[0], options.gtcrn / names[1]


def onnx_cases(options: Options) -> dict[Path, dict[str, Any]]:
    """Each file in the folder of ONNX files, and what `models.json` there says of it."""
    if options.onnx is None or not (listing := options.onnx / "models.json").exists():
        raise Skip("pass --onnx a folder with a models.json; docs/benchmarks.md says what that holds")
    return {options.onnx / name: case for name, case in json.loads(listing.read_text()).items()}


def sentences() -> list[str]:
    """The distinct sentences of the language reference that comes with Python, without code and tables."""
    paragraphs = (" ".join(p.split()) for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
    prose = (p for p in paragraphs if re.fullmatch(r"[A-Z][^|=>*+]+\.", p))
    return list(dict.fromkeys(s for p in prose for s in re.split(r"(?<=\.) (?=[A-Z])", p)))


def tokenize(model: str, texts: list[str]) -> list[np.ndarray]:
    """Each text's ids as int32 [1, T], unpadded and uncut."""
    from tokenizers import Tokenizer

    spec = json.loads(download(model, "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    encode = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode  # new in 1.0
    return [np.array([encode(text).ids], np.int32) for text in texts]


def text_ids(model: str, rows: int, length: int) -> np.ndarray:
    """Running text as int32 [rows, length]."""
    (ids,) = tokenize(model, [" ".join(sentences()[:400])])
    return ids[0, : rows * length].reshape(rows, length)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
