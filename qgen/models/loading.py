"""A transformers model from a GGUF file. It is built without memory, and its layers are then filled or replaced."""

import os
from typing import Any

import numpy as np
import torch
from gguf import Keys
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.models.configuration import config_of, tensor_namer
from qgen.runtime.arguments import type_name
from qgen.runtime.devices import open_device
from qgen.runtime.gguf_file import GgufFile, read_gguf
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer
from qgen.torch.packed import Packed
from qgen.torch.saving import forbid_save_pretrained

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ROPE_FACTORS = "rope_freqs.weight"


def load_model(path: str | os.PathLike[str], device: Any = "cuda", dtype: torch.dtype | str | None = None) -> Any:
    """A causal language model whose quantized weights stay packed.

    `dtype` is that of the activations and the other weights. The default is bfloat16 on a GPU that has it, or float32.
    """
    return build_model(read_gguf(path), device, dtype, packed=True)


def build_model(file: GgufFile, device: Any, dtype: Any, *, packed: bool) -> Any:
    config, device = config_of(file), _checked_device(device)
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    dtype = getattr(torch, type_name(dtype or ("bfloat16" if has_bfloat16 else "float32")))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    _Filler(file, model, device, dtype, packed).fill()
    ends = [file.metadata[key] for key in (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID) if key in file.metadata]
    model.generation_config.eos_token_id = ends or None
    forbid_save_pretrained(model)
    return model.eval()


def _checked_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise Error(f'unknown device {name!r}; there are "cpu", "cuda" and "cuda:N"') from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Error('torch finds no CUDA GPU; the device "cpu" works without one, slowly')
    if device.type == "cuda":
        open_device(device)
    return torch.empty(0, device=device).device


class _Filler:
    def __init__(self, file: GgufFile, model: Any, device: torch.device, dtype: torch.dtype, packed: bool) -> None:
        self.file, self.model, self.device, self.dtype, self.keeps_packed = file, model, device, dtype, packed
        self.stem_of, self.unused = tensor_namer(file, model.config.num_hidden_layers), set(file)

    def fill(self) -> None:
        model, is_tied = self.model, self.model.config.tie_word_embeddings
        for name, module in list(model.named_modules()):
            if not (is_tied and module is model.get_output_embeddings()):
                self._fill(name, module)
        embedding = model.get_input_embeddings()
        if is_tied and isinstance(embedding, Embedding):
            model.set_output_embeddings(OutputLayer(embedding.packed))
            # They share a module, not a parameter, so transformers must not tie them again.
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
        elif is_tied:
            model.get_output_embeddings().weight = embedding.weight
        elif isinstance(output := model.get_output_embeddings(), Linear):
            model.set_output_embeddings(OutputLayer(output.packed, output.bias))
        for name, module in list(model.named_modules()):
            if isinstance(getattr(module, "up_proj", None), Linear):
                gate, up, down = (getattr(module, part) for part in _PROJECTIONS)
                model.set_submodule(name, GatedMlp(gate, up, down, model.config.hidden_act))
        if self.unused:
            raise Error(f"{self.file.paths[0]} has {min(self.unused)}, for which a {type(model).__name__} has no place")

    def _fill(self, name: str, module: Any) -> None:
        stem = self.stem_of(name)
        if hasattr(module, "gate_up_proj"):
            self._fill_experts(name, module)
        elif hasattr(module, "inv_freq"):
            self.model.set_submodule(name, self._rotary(module))
        elif isinstance(module, nn.Linear | Conv1D | nn.Embedding) and self._is_packed(f"{stem}.weight"):
            packed = self._packed(f"{stem}.weight", module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1])
            bias = None if getattr(module, "bias", None) is None else self._dense(f"{stem}.bias", packed.shape[:1])
            self.model.set_submodule(
                name, Embedding(packed) if isinstance(module, nn.Embedding) else Linear(packed, bias)
            )
        else:
            for kind, parameter in list(module.named_parameters(recurse=False)):
                flip = -1 if isinstance(module, Conv1D) else 1  # it keeps its weights transposed
                values = self._dense(f"{stem}.{kind}", parameter.shape[::flip])
                setattr(module, kind, nn.Parameter(values.t().contiguous() if flip < 0 else values))

    def _fill_experts(self, name: str, module: Any) -> None:
        experts, rows, columns = module.down_proj.shape
        names = [f"{self.stem_of(f'{name}.{part}')}.weight" for part in _PROJECTIONS]
        shapes = [(experts, columns, rows), (experts, columns, rows), (experts, rows, columns)]
        if all(map(self._is_packed, names)):
            gate, up, down = map(self._packed, names, shapes)
            self.model.set_submodule(name, Experts(gate, up, down, self.model.config.hidden_act))
        elif any(map(self._is_packed, names)):
            raise Error(f"{', '.join(names)} must all be quantized, or none")
        else:
            *halves, last = map(self._dense, names, shapes)
            module.gate_up_proj, module.down_proj = nn.Parameter(torch.cat(halves, dim=1)), nn.Parameter(last)

    def _rotary(self, module: Any) -> Any:
        """Llama 3 stretches its frequencies, and its files hold the factors."""
        rotary = type(module)(self.model.config)
        if _ROPE_FACTORS in self.file:
            factors = torch.from_numpy(self.file[_ROPE_FACTORS].dequantize())
            self._rows(_ROPE_FACTORS, rotary.inv_freq.shape)
            rotary.inv_freq, rotary.original_inv_freq = rotary.inv_freq / factors, rotary.inv_freq / factors
        return rotary.to(self.device)

    def _is_packed(self, name: str) -> bool:
        return self.keeps_packed and self.file[name].format is not None and len(self.file[name].shape) > 1

    def _packed(self, name: str, shape: tuple[int, ...]) -> Packed:
        tensor = self.file[name]
        assert tensor.format
        return Packed(tensor.format, tensor.packed[self._rows(name, shape)], self.device, self.dtype)

    def _dense(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        rows = self._rows(name, shape)
        return torch.from_numpy(self.file[name].dequantize()[rows].reshape(shape)).to(self.dtype).to(self.device)

    def _rows(self, name: str, shape: tuple[int, ...]) -> slice | Array:
        """Claims a tensor, and gives its rows' order: llama.cpp interleaves the halves of each head of q and k."""
        found, config = self.file[name].shape, self.model.config
        if [n for n in found if n != 1] != [n for n in shape if n != 1]:
            raise Error(f"{name} has the shape {list(found)}, but the file's own metadata implies {list(shape)}")
        self.unused.discard(name)
        if config.model_type != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return slice(None)
        return np.arange(found[0]).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()
