"""Adds a LoRA adapter to a model from a GGUF file: a folder that PEFT saved, or a GGUF file that llama.cpp made."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from gguf import Keys
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile, read_gguf
from qgen.models.architectures import BY_MODEL_TYPE
from qgen.models.metadata import Metadata
from qgen.torch.layers import Experts, LowRank
from qgen.torch.mixtures import EXPERT_PARTS, parameter_of, stack_of

_ACTIVATED = "it is an activated LoRA, which acts on a part of the text only"


def open_lora(path: Path) -> GgufFile | Path:
    """Refuses what is no adapter, before a model is loaded for it. A file in PEFT's folder stands for the folder."""
    folder = path.parent if path.name.startswith("adapter_") and path.suffix != ".gguf" and path.is_file() else path
    if folder.is_dir():
        has_weights = any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin"))
        if not has_weights or not (folder / "adapter_config.json").is_file():
            raise Error(f"{folder} is no PEFT adapter: that has adapter_config.json and adapter_model.safetensors")
        if not find_spec("peft"):
            raise Error(f"{folder} is a PEFT adapter, which needs the package peft")
        return folder
    file = read_gguf(path)
    if file.metadata.get(Keys.Adapter.TYPE) != "lora":
        raise Error(f"{path} is no LoRA adapter; llama.cpp's convert_lora_to_gguf.py makes one")
    if Keys.Adapter.ALORA_INVOCATION_TOKENS in file.metadata:
        raise Error(f"cannot use {path}: {_ACTIVATED}")
    return file


def add_lora(model: Any, adapter: GgufFile | Path) -> None:
    """Changes the model in place. The packed weights stay as they are."""
    if isinstance(adapter, Path):
        _add_peft_adapter(model, adapter)
    else:
        _GgufAdapter(model, adapter).add()
    model.eval()


def _add_peft_adapter(model: Any, folder: Path) -> None:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, peft.LoraConfig):
            raise Error(f"it has a {type(config).__name__}, not a LoraConfig")
        if config.alora_invocation_tokens:
            raise Error(_ACTIVATED)
        loaded = peft.PeftModel(model, config).load_adapter(str(folder), "default", torch_device=str(model.device))
        if strays := [*loaded.missing_keys, *loaded.unexpected_keys]:
            raise Error(f"only one of the adapter and the model has {strays[0]}")
    except Exception as error:  # PEFT passes on whatever its readers and torch raise
        raise Error(f"cannot use {folder} with this model: {' '.join(str(error).split()):.300}") from None


class LoraLayer(nn.Module):
    """base(x) + x a^T b^T. For an embedding, `a` has a row for each token."""

    a: Tensor
    b: Tensor

    def __init__(self, base: nn.Module, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.base = base
        self.register_buffer("a", a)
        self.register_buffer("b", b)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.a[x] if isinstance(self.base, nn.Embedding) else x.to(self.a.dtype) @ self.a.T
        y: Tensor = self.base(x)
        return y + (narrow @ self.b.T).to(y.dtype)


class LoraExperts(Experts):
    """Experts with lasting `updates`. Their own class tells the fused step that it cannot run them."""


class _GgufAdapter:
    """For a tensor X of the model, the file has X.lora_a and X.lora_b, or X itself if that is a norm."""

    def __init__(self, model: Any, file: GgufFile) -> None:
        self._model, self._file, self._family = model, file, BY_MODEL_TYPE[model.config.model_type]
        self._paths = dict(self._family.parts(model))
        for stem, path in list(self._paths.items()):  # Gemma 4's files have gate and up in one tensor
            if stem.endswith("ffn_gate_exps"):
                self._paths[stem.replace("gate", "gate_up")] = path.replace("gate_proj", "gate_up_proj")
        self._alpha = Metadata(file).value(Keys.Adapter.LORA_ALPHA, 0.0)

    def add(self) -> None:
        if (name := self._file.metadata.get(Keys.General.ARCHITECTURE)) != self._family.name:
            raise self._misfit(f"it is for the architecture {name!r}, not {self._family.name!r}")
        for name in dict.fromkeys(name.removesuffix(".lora_a").removesuffix(".lora_b") for name in self._file):
            stem = name.removesuffix(".weight")
            if stem not in self._paths or (name in self._file) != stem.endswith("_norm"):
                raise self._misfit(f"the model has no place for its {name}")
            if name in self._file:
                weight = self._model.get_submodule(self._paths[stem]).weight
                is_less_one = self._family.role(name) in self._family.gains_less_one
                weight.data = (self._values(name, tuple(weight.shape), torch.float32) - int(is_less_one)).to(weight)
            elif stem.endswith("_exps"):
                self._adapt_experts(name, self._paths[stem])
            else:
                self._adapt_layer(name, self._paths[stem])

    def _adapt_layer(self, name: str, path: str) -> None:
        layer = self._model.get_submodule(path)
        rows, columns = reversed(layer.weight.shape) if isinstance(layer, Conv1D) else layer.weight.shape
        if isinstance(layer, nn.Embedding):
            scale: Any = layer.embed_scale if self._family.scales_embedding else 1
            b = scale * self._scaled_b(name, (columns,))
            self._model.set_submodule(path, LoraLayer(layer, self._values(f"{name}.lora_a", (rows, b.shape[1])), b))
            return
        a, b = self._factors(name, (rows, columns))
        role, config = self._family.role(name), self._model.config
        if order := self._family.row_orders.get(role):  # the factors are in the order of the file's weights
            b = b[order(config, rows)]
        if order := self._family.column_orders.get(role):
            a = a[:, order(config, columns)]
        if isinstance(layer, nn.Linear | Conv1D):
            self._model.set_submodule(path, LoraLayer(layer, a, b))
        else:  # a router, which returns more than its product
            layer.weight.data += b @ a

    def _adapt_experts(self, name: str, path: str) -> None:
        path, _, part = path.rpartition(".")
        experts, parts = self._model.get_submodule(path), EXPERT_PARTS[:2] if part == "gate_up_proj" else (part,)
        if isinstance(experts, Experts):
            count, rows, columns = (experts.down if part == "down_proj" else experts.up).shape
        else:
            count, rows, columns = stack_of(experts, parts[0]).shape
        a, b = self._factors(name, (count, len(parts) * rows, columns))
        shares = dict(zip(parts, b.chunk(len(parts), dim=1), strict=True))
        if not isinstance(experts, Experts):
            for own, share in shares.items():
                stack_of(experts, own).add_(share @ a)
            return
        if part != "down_proj":  # the rows of gate and up as the dense experts have them; one may get nothing
            halves = [shares.get(half, b.new_zeros(count, rows, b.shape[-1])) for half in EXPERT_PARTS[:2]]
            b = torch.stack(halves, dim=2 if experts.layout.is_interleaved else 1).flatten(1, 2)
        stacks = experts.gate, experts.up, experts.down
        adapted = LoraExperts(*stacks, experts.activation, experts.biases, layout=experts.layout)
        update = LowRank(parameter_of(parts[0]), a.flatten(0, 1), b.permute(1, 2, 0).flatten(1), scaling=1)
        adapted.updates = (*experts.updates, update)
        self._model.set_submodule(path, adapted)

    def _factors(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """a and b, so that b a is the change to weights of this shape."""
        b = self._scaled_b(name, shape[:-1])
        return self._values(f"{name}.lora_a", (*shape[:-2], b.shape[-1], shape[-1])), b

    def _scaled_b(self, name: str, rows: tuple[int, ...]) -> Tensor:
        """As in llama.cpp, an alpha of zero means no scaling."""
        rank = max(1, self._file[f"{name}.lora_b"].shape[-1])
        return self._values(f"{name}.lora_b", (*rows, rank)) * (self._alpha / rank or 1)

    def _values(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self._file[name]).shape != shape:
            raise self._misfit(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        return torch.from_numpy(tensor.dequantize()).to(self._model.device, dtype or self._model.dtype)

    def _misfit(self, cause: str) -> Error:
        return Error(f"cannot use {self._file.paths[0]} with this model: {cause}")
