"""Reference models in plain Flax NNX, and text generation."""

from jaxrt.models.bert import Bert, BertConfig
from jaxrt.models.gpt2 import GPT2, GPT2Config
from jaxrt.models.gtcrn import GTCRN
from jaxrt.models.llama import Llama, LlamaConfig
from jaxrt.models.resnet import ResNet, ResNetConfig

__all__ = [
    "GPT2",
    "GTCRN",
    "Bert",
    "BertConfig",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
]
