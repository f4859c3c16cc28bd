"""What quantizing does to a model's predictions of a text, measured as llama.cpp does: on each chunk's second half."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile
from qgen.models.architectures import architecture_of
from qgen.models.configuration import tensor_namer
from qgen.models.loading import build_model
from qgen.models.tensors import Split, Tensors
from qgen.torch.mixtures import EXPERT_PARTS, holds_experts, inner_values, stack_of


class Score(NamedTuple):
    perplexity: float
    divergence: float  # KL, from the original, in nats


def decoded_model(file: GgufFile, device: str) -> Any:
    """Decoded once, so that a score is the format's and not the kernels'."""
    return build_model(file, device, torch.float32, packed=False)


class Evaluation:
    """Runs the original model over the chunks of a text, and keeps its predictions."""

    def __init__(self, model: Any, chunks: Tensor) -> None:
        self.chunks = chunks
        self._predictions = [logs.half().cpu() for logs in self._predict(model)]
        self.original = self._score(iter(self._predictions))

    def score(self, model: Any) -> Score:
        return self._score(self._predict(model))

    def _predict(self, model: Any) -> Iterator[Tensor]:
        for chunk in self.chunks:
            with torch.no_grad():
                logits = model(chunk[None].to(model.device), logits_to_keep=len(chunk) // 2, use_cache=False).logits
            yield logits[0, -(len(chunk) // 2) : -1].log_softmax(dim=-1)

    def _score(self, predictions: Iterator[Tensor]) -> Score:
        loss = divergence = 0.0
        for chunk, logs, stored in zip(self.chunks, predictions, self._predictions, strict=True):
            original, logs = stored.to(logs.device).float().log_softmax(dim=-1), logs.float().log_softmax(dim=-1)
            loss -= float(logs.gather(1, chunk[-len(logs) :, None].to(logs.device)).mean())
            divergence += float((original.exp() * (original - logs)).sum(dim=-1).mean())
        return Score(math.exp(min(loss / len(self.chunks), 700)), divergence / len(self.chunks))


class InputSums(NamedTuple):
    shape: tuple[int, ...]  # of the weights
    squares: Array  # [matrices, columns]
    counts: Array  # [matrices]


def importance_sums(model: Any, file: GgufFile, chunks: Tensor) -> dict[str, tuple[Array, Array]]:
    """What `write_imatrix` takes: the summed squares of each tensor's inputs, and their number."""
    sums: dict[str, tuple[Array, Array]] = {}
    stem_of = tensor_namer(file, model)
    stored = Tensors(file, architecture_of(file), model)
    for name, (shape, squares, counts) in input_sums(model, chunks).items():
        if isinstance(weights := stored.weights(stem_of(name), shape), Split):
            continue  # llama.cpp multiplies its two tensors by other inputs than transformers does
        before = sums.get(weights.tensor.name, (0, 0))  # layers that the file fuses add to the same sums
        sums[weights.tensor.name] = before[0] + squares, before[1] + counts
    return sums


def input_sums(model: Any, chunks: Tensor) -> dict[str, InputSums]:
    """The same by the matrices' paths in the model."""
    sums: dict[str, InputSums] = {}

    def add(name: str, shape: tuple[int, ...], inputs: list[Tensor]) -> None:
        """One input for each matrix of the tensor."""
        squares = torch.stack([x.reshape(-1, x.shape[-1]).double().square().sum(dim=0) for x in inputs]).cpu().numpy()
        counts = torch.tensor([math.prod(x.shape[:-1]) for x in inputs]).numpy()
        if before := sums.get(name):
            squares, counts = before.squares + squares, before.counts + counts
        sums[name] = InputSums(shape, squares, counts)

    def add_experts(name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        hidden, ids, *_ = arguments
        inputs = [hidden[(ids == expert).any(dim=-1)] for expert in range(module.num_experts)]
        inner = [inner_values(module, expert, x, module.gate_up_proj) for expert, x in enumerate(inputs)]
        for part, own in zip(EXPERT_PARTS, (inputs, inputs, inner), strict=True):
            add(f"{name}.{part}", tuple(stack_of(module, part).shape), own)

    def add_linear(name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        weights = module.weight.T if isinstance(module, Conv1D) else module.weight
        add(name, tuple(weights.shape), [arguments[0]])

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            is_linear = isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
            if is_linear or holds_experts(module):
                hook = partial(add_linear if is_linear else add_experts, name)
                hooks.enter_context(module.register_forward_pre_hook(hook))
        for chunk in chunks:
            model.base_model(chunk[None].to(model.device), use_cache=False)
    return sums
