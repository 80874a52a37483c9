"""Loads a published model, whichever of the reference models it is."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from flax import nnx

from jaxrt.models.bert import Bert, BertConfig
from jaxrt.models.gpt2 import GPT2, GPT2Config
from jaxrt.models.llama import Llama, LlamaConfig
from jaxrt.models.published import names
from jaxrt.models.published.configs import read_config
from jaxrt.models.published.files import ModelFiles
from jaxrt.models.published.fill import fill
from jaxrt.models.published.gguf import read_gguf
from jaxrt.models.published.options import Options
from jaxrt.models.resnet import ResNet, ResNetConfig

_MODELS: dict[type, tuple[Callable[..., nnx.Module], names.Names]] = {
    LlamaConfig: (Llama, names.LLAMA),
    GPT2Config: (GPT2, names.GPT2),
    BertConfig: (Bert, names.BERT),
    ResNetConfig: (ResNet, names.RESNET),
}


def from_pretrained(
    source: str | os.PathLike[str], *, param_dtype: Any = None, ignore_options: Collection[str] = ()
) -> Any:
    """The `Llama`, `GPT2`, `Bert` or `ResNet` at a hub id, an `hf://` address, a folder or a GGUF file.

    Weights keep the file's dtype unless `param_dtype` gives another; quantized ones become float32.
    A config option that the model does not implement is a `CheckpointError`, unless it is named in
    `ignore_options`. So is a tensor that is missing or left over.
    """
    return read_model(ModelFiles(source), param_dtype, ignore_options)


def read_model(files: ModelFiles, param_dtype: Any = None, ignore_options: Collection[str] = ()) -> Any:
    ignored = {ignore_options} if isinstance(ignore_options, str) else ignore_options

    def options(values: Mapping[str, Any], origin: str) -> Options:
        return Options({name: value for name, value in values.items() if name not in ignored}, origin)

    if not files.has_config:
        with files.open_gguf() as checkpoint:
            llama, table = read_gguf(options(checkpoint.metadata, files.name), checkpoint)
            return fill(partial(Llama, llama), checkpoint, table, param_dtype)
    # The config comes first, so that a model which is refused is not downloaded.
    config = read_config(options(files.json("config.json"), f"the config of {files.name}"))
    model, table = _MODELS[type(config)]
    with files.open() as checkpoint:
        return fill(partial(model, config), checkpoint, table, param_dtype)
