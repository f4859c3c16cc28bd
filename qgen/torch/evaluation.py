"""What quantizing does to a model's predictions of a text, measured as llama.cpp does: on each chunk's second half."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile, read_gguf
from qgen.models.architectures import architecture_of
from qgen.models.configuration import tensor_namer
from qgen.models.loading import build_model
from qgen.models.tensors import Tensors
from qgen.models.tokenizing import build_tokenizer

CHUNK_TOKENS = 512
_LEAST_TOKENS = 16


class Score(NamedTuple):
    perplexity: float
    divergence: float  # KL, from the original, in nats


class Evaluation:
    """Runs the original model over the text, and keeps its predictions and the squares of its layers' inputs."""

    def __init__(self, file: GgufFile, text: str, most_chunks: int, device: str) -> None:
        self._device, tokenizer = device, build_tokenizer(file)
        tokens = tokenizer(text[: 20 * CHUNK_TOKENS * most_chunks], add_special_tokens=False, verbose=False).input_ids
        if len(tokens) < _LEAST_TOKENS:
            raise Error(f"the text has {len(tokens)} tokens; at least {_LEAST_TOKENS} are needed")
        model = self._load(file)
        length = min(CHUNK_TOKENS, len(tokens), model.config.max_position_embeddings)
        self.chunks = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)[:most_chunks]
        if start := tokenizer("").input_ids[:1]:
            self.chunks[:, 0] = start[0]
        self.sums: dict[str, tuple[Array, Array]] = {}
        self._watch(model, file)
        self._predictions = [logs.half().cpu() for logs in self._predict(model)]
        self.original = self._score(iter(self._predictions))

    def score(self, path: Path) -> Score:
        return self._score(self._predict(self._load(read_gguf(path))))

    def _load(self, file: GgufFile) -> Any:
        """Decoded once, so that the score is the format's and not the kernels'."""
        return build_model(file, self._device, torch.float32, packed=False)

    def _predict(self, model: Any) -> Iterator[Tensor]:
        for chunk in self.chunks:
            with torch.no_grad():
                logits = model(chunk[None].to(model.device), logits_to_keep=len(chunk) // 2, use_cache=False).logits
            yield logits[0, :-1].log_softmax(dim=-1)

    def _score(self, predictions: Iterator[Tensor]) -> Score:
        loss = divergence = 0.0
        for chunk, logs, stored in zip(self.chunks, predictions, self._predictions, strict=True):
            original, logs = stored.to(logs.device).float().log_softmax(dim=-1), logs.float().log_softmax(dim=-1)
            loss -= float(logs.gather(1, chunk[-len(logs) :, None].to(logs.device)).mean())
            divergence += float((original.exp() * (original - logs)).sum(dim=-1).mean())
        return Score(math.exp(min(loss / len(self.chunks), 700)), divergence / len(self.chunks))

    def _watch(self, model: Any, file: GgufFile) -> None:
        stem_of = tensor_namer(file, model.config.num_hidden_layers)
        stored = Tensors(file, architecture_of(file), model.config)

        def add(name: str, shape: tuple[int, ...], inputs: list[Tensor]) -> None:
            """One input for each matrix of the tensor. Layers that the file fuses add to the same sums."""
            squares = (
                torch.stack([x.reshape(-1, x.shape[-1]).double().square().sum(dim=0) for x in inputs]).cpu().numpy()
            )
            counts = torch.tensor([math.prod(x.shape[:-1]) for x in inputs]).numpy()
            tensor = stored.take(f"{stem_of(name)}.weight", shape).tensor.name
            before = self.sums.get(tensor, (0, 0))
            self.sums[tensor] = before[0] + squares, before[1] + counts

        def add_experts(name: str, module: Any, hidden: Tensor, ids: Tensor, *_: Tensor) -> None:
            inputs = [hidden[(ids == expert).any(dim=-1)] for expert in range(module.num_experts)]
            halves = [(x @ weights.T).chunk(2, dim=-1) for x, weights in zip(inputs, module.gate_up_proj, strict=True)]
            experts, width, inner = module.down_proj.shape
            add(f"{name}.gate_proj", (experts, inner, width), inputs)
            add(f"{name}.up_proj", (experts, inner, width), inputs)
            add(f"{name}.down_proj", (experts, width, inner), [module.act_fn(gate) * up for gate, up in halves])

        def add_linear(name: str, module: Any, hidden: Tensor) -> None:
            weights = module.weight.T if isinstance(module, Conv1D) else module.weight
            add(name, tuple(weights.shape), [hidden])

        for name, module in model.named_modules():
            if hasattr(module, "gate_up_proj"):
                module.register_forward_pre_hook(lambda module, inputs, name=name: add_experts(name, module, *inputs))
            elif isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings():
                module.register_forward_pre_hook(lambda module, inputs, name=name: add_linear(name, module, *inputs))
