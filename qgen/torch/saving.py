"""Keeps packed layers out of transformers' checkpoints: `from_pretrained` would put random weights in their place."""

from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from qgen.codegen.errors import Error
from qgen.torch.packed import Packed


def forbid_save_pretrained(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(isinstance(module, Packed) for module in part.modules()):
            part.save_pretrained = _refuse


def _refuse(*_: object, **__: object) -> NoReturn:
    advice = "save the model's state_dict(), or only its PEFT adapter, or write a GGUF file with `qgen quantize`"
    raise Error(f"from_pretrained could not read packed layers back; {advice}")
