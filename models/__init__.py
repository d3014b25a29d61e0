"""Reference models, written against the public API alone."""

from jaxckpt.models.bart import Bart, BartConfig, BartDecoderLayer
from jaxckpt.models.densenet import DenseNet
from jaxckpt.models.fcn import FCN
from jaxckpt.models.gpt2 import GPT2, GPT2Config
from jaxckpt.models.llama import Llama, LlamaConfig, LoRA

__all__ = [
    "FCN",
    "GPT2",
    "Bart",
    "BartConfig",
    "BartDecoderLayer",
    "DenseNet",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "LoRA",
]
