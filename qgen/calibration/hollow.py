"""A GGUF file as a transformers model that holds the weights of only one layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from qgen.calibration.matrices import matrix_at, residuals_of
from qgen.calibration.replay import Batch
from qgen.calibration.sequence import Subject
from qgen.calibration.text import Cutter
from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import architecture_of
from qgen.models.filling import dense_values
from qgen.models.loading import build_model
from qgen.models.placement import checked_device
from qgen.models.rotary import rotary_of
from qgen.models.tensors import Split, Stored, Tensors
from qgen.models.tokenizing import build_tokenizer


class HollowModel:
    """Its chain is the embedding and the layers. `stored` has each part's weights in the file, by the part's path.

    `split` has those that the file holds as two tensors. They are quantized without the text.
    """

    def __init__(self, file: GgufFile, device: str) -> None:
        self.file, self.architecture, self.device = file, architecture_of(file), checked_device(device)
        self.model: Any = build_model(file, "meta", torch.float32, packed=False).requires_grad_(False)
        model, architecture, config = self.model, self.architecture, self.model.config
        if any(getattr(config, setting) for setting in architecture.side_inputs):
            cause = "since its layers read more than the last one's output"
            raise Error(f"{file.paths[0]} cannot be run a layer at a time, as a text needs, {cause}")
        self.embedding, self.output = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding_scale: float = self.embedding.scalar_embed_scale if architecture.scales_embedding else 1.0
        self.chain: list[nn.Module] = [self.embedding, *model.get_submodule(architecture.layers)]
        self.is_tied: bool = config.tie_word_embeddings
        self.stored: dict[str, Stored] = {}
        self.split: dict[str, Split] = {}
        self._biases: dict[str, Stored] = {}
        tensors = Tensors(file, architecture, model)
        for stem, path in architecture.parts(model):
            matrix, source = matrix_at(model, path), "token_embd" if stem == "output" and self.is_tied else stem
            if isinstance(weights := tensors.weights(source, tuple(matrix.weights.shape)), Split):
                self.split[path] = weights
            else:
                self.stored[path] = weights._replace(columns=None)  # the model has the file's order
            if matrix.bias is not None:
                self._biases[path] = tensors.take(f"{stem}.bias", tuple(matrix.bias.shape))
        self._values = {
            path: tensors.value(name, attrgetter(path)(model).shape) for name, path in architecture.values(model)
        }
        outer = [path for role, path in architecture.parts(model) if role in architecture.outer_parts]
        for part in map(model.get_submodule, outer):
            if part not in (self.embedding, self.output):
                self._load(part)
        if architecture.rotary:
            rotary = rotary_of(file, tensors, type(model.get_submodule(architecture.rotary)), config)
            model.set_submodule(architecture.rotary, rotary.to(self.device))
        if self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0):
            model.forward = torch.autocast("cuda", torch.bfloat16, cache_enabled=False)(model.forward)

    def cutter(self) -> Cutter:
        return Cutter(build_tokenizer(self.file), self.model.config.max_position_embeddings)

    def subject(self, chunks: Tensor, at_once: int) -> Subject:
        batches = [Batch((ids,), {"use_cache": False}) for ids in torch.split(chunks.to(self.device), at_once)]
        return Subject(self.model, self.chain, batches, residuals_of(self.chain, self.architecture), self.loaded)

    @contextmanager
    def loaded(self, link: nn.Module | None) -> Iterator[None]:
        """Holds the weights of a link, or with None, those of the output layer."""
        module = self.output if link is None else link
        self._load(module)
        try:
            yield
        finally:
            module.to_empty(device="meta")

    def _load(self, module: nn.Module) -> None:
        members = set(module.to_empty(device=self.device).modules())
        weights: dict[str, Stored | Split] = {**self.stored, **self.split}
        for path, stored in weights.items():
            if (matrix := matrix_at(self.model, path)).module in members:
                matrix.weights.copy_(dense_values(stored, self.device))
                if matrix.bias is not None:
                    matrix.bias.copy_(dense_values(self._biases[path], self.device))
        for path, stored in self._values.items():
            if self.model.get_submodule(path.rpartition(".")[0]) in members:
                values = attrgetter(path)(self.model).detach()
                values.copy_(dense_values(stored, self.device).reshape(values.shape))
        if module is self.embedding and self.architecture.scales_embedding:
            module.get_buffer("embed_scale").fill_(self.embedding_scale)
