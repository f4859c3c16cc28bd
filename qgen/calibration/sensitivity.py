"""Measures how much the model's predictions depend on each weight, by gradients, a layer at a time.

Each next token is drawn from the model's own prediction. The mean square of the gradient of its log-probability is then
the Fisher information: a small error e in a weight adds e^2 / 2 times that to the KL divergence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qgen.calibration.hollow import HollowModel
from qgen.calibration.matrices import matrix_at
from qgen.calibration.moments import Sums
from qgen.calibration.replay import Replay
from qgen.codegen.errors import Error
from qgen.convert.budget import Sensitivity
from qgen.convert.mixes import weight_matrices
from qgen.models.tensors import Stored
from qgen.runtime.verify.checks import spread

_CHUNKS = 4


class Survey(NamedTuple):
    sensitivities: dict[str, Sensitivity]  # by tensor
    as_input: Tensor  # the moments of the embedding as the model's input, on the scale of those of the output layer


def survey(hollow: HollowModel, chunks: Tensor, advance: Callable[[int], None]) -> Survey:
    """`advance` is told of each link of the chain twice, on the way forward and on the way back."""
    chunks = chunks[torch.from_numpy(spread(len(chunks), _CHUNKS))]
    replay = Replay(hollow.model, hollow.chain, hollow.subject(chunks, at_once=1).batches)
    states: list[list[Tensor]] = [[]]  # before each link; they wait on the host
    with torch.no_grad():
        for link in hollow.chain:
            with hollow.loaded(link):
                replay.finish_link()
            states.append([state.cpu() for state in replay.states])
            advance(1)
    backward = _Backward(hollow, replay, chunks.numel())
    with torch.enable_grad():
        backward.through(None, states.pop())
        for link in reversed(hollow.chain):
            replay.finished -= 1
            backward.through(link, states.pop())
            advance(1)
    return Survey(_with_idle_tensors(hollow, backward.sensitivities), backward.as_input())


def _with_idle_tensors(hollow: HollowModel, measured: dict[str, Sensitivity]) -> dict[str, Sensitivity]:
    """Some tensors take no part, such as those of a layer that guesses later tokens. Their rows count as usual ones."""
    usual = np.median([sensitivity.rows.mean() for sensitivity in measured.values()])
    idle = [tensor for tensor in weight_matrices(hollow.file, least=1) if tensor.name not in measured]
    return measured | {
        tensor.name: Sensitivity(np.full(tensor.shape[:-1], usual), np.ones((*tensor.shape[:-2], tensor.shape[-1])))
        for tensor in idle
    }


class _Backward:
    def __init__(self, hollow: HollowModel, replay: Replay, tokens: int) -> None:
        self.hollow, self.replay, self.tokens = hollow, replay, tokens
        self.sensitivities: dict[str, Sensitivity] = {}
        self._gradients: dict[int, Tensor] = {}  # for each batch, by the input of the link last passed
        self._doubt = 0.0  # the mean chance that two draws of a next token differ
        self._random = torch.Generator(hollow.device).manual_seed(0)

    def through(self, link: nn.Module | None, states: list[Tensor]) -> None:
        hollow, replay = self.hollow, self.replay
        members = set((hollow.output if link is None else link).modules())
        paths = [*hollow.split, *(path for path, stored in hollow.stored.items() if len(stored.shape) > 1)]
        matrices = {path: matrix_at(hollow.model, path) for path in paths}
        matrices = {path: matrix for path, matrix in matrices.items() if matrix.module in members}
        with hollow.loaded(link):
            parameters = [matrix.parameter.requires_grad_() for matrix in matrices.values()]
            for batch in range(len(replay.batches)):
                inputs = [states[batch].to(hollow.device).requires_grad_()] if states else []
                replay.states[batch] = inputs[0] if inputs else None
                output = replay.output(batch)
                loss = self._log_probability(output.logits) if link is None else (output * self._gradients[batch]).sum()
                gradients = torch.autograd.grad(loss, [*parameters, *inputs], materialize_grads=True)
                for (path, matrix), gradient in zip(matrices.items(), gradients, strict=False):
                    self._add(path, matrix.within(gradient))
                if inputs:
                    self._gradients[batch] = gradients[-1]
                del output, loss, gradients

    def _log_probability(self, logits: Tensor) -> Tensor:
        logs = logits[0].float().log_softmax(dim=-1)
        if not (chances := logs.detach().exp()).isfinite().all():
            raise Error(f"{self.hollow.file.paths[0]} predicts NaN on this text")
        self._doubt += float((1 - chances.square().sum(dim=-1)).sum()) / self.tokens
        return logs.gather(1, torch.multinomial(chances, 1, generator=self._random)).sum()

    def _add(self, path: str, gradient: Tensor) -> None:
        if split := self.hollow.split.get(path):
            heads, _, key_size = split.for_keys.shape
            by_head = torch.unflatten(gradient, 0, (heads, -1))
            self._add_stored(split.for_keys, by_head[:, :key_size].mT)
            self._add_stored(split.for_values, by_head[:, key_size:])
        else:
            self._add_stored(self.hollow.stored[path], gradient)

    def _add_stored(self, stored: Stored, gradient: Tensor) -> None:
        shape = stored.tensor.shape if len(stored.tensor.shape) > 1 else stored.shape
        empty = Sensitivity(np.zeros(shape[:-1]), np.zeros((*shape[:-2], shape[-1])))
        total = self.sensitivities.setdefault(stored.tensor.name, empty)
        rows, columns = (torch.linalg.vector_norm(gradient, dim=axis).double().square().cpu() for axis in (-1, -2))
        total.rows[..., stored.rows] += rows.numpy() / (2 * self.tokens)
        total.columns[...] += columns.numpy()

    def as_input(self) -> Tensor:
        """An error e in a token's row costs (e g)^2 where the token is read, and doubt * (e x)^2 where it is likely."""
        gradients = torch.cat([gradient[0] for gradient in self._gradients.values()])
        sums = Sums(gradients[:0])
        sums.add(self.hollow.embedding_scale * gradients)
        return sums.finish("the embedding", None)[1] / max(self._doubt, 1e-3)
