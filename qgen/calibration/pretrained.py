"""A model from a transformers folder or from the hub, for `qgen compare`."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from qgen.calibration.matrices import matrix_at, paths_of
from qgen.calibration.modules import calibrated
from qgen.calibration.rounding import CHUNKS_AT_ONCE, Rounder, decode_into
from qgen.calibration.sequence import Target
from qgen.calibration.text import CHUNK_TOKENS, Cutter
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.convert.recipe import substitute
from qgen.convert.slabs import relative_error
from qgen.models.placement import checked_device
from qgen.torch.swapping import layers_to_pack


class Weights(NamedTuple):
    """A matrix, or a stack of experts' matrices, which can be sampled like a GGUF file's tensor."""

    name: str
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def rows(self, which: Array) -> Array:
        return self.values[np.unravel_index(which, self.shape[:-1])].cpu().numpy()


class Trial(NamedTuple):
    model: Any  # with the decoded weights
    bits: float  # a weight of the layers' matrices
    error: float


class Pretrained:
    """`matrices` are those of its layers, without the embedding and the output layer."""

    def __init__(self, name: str, device: str) -> None:
        self.name, place = name, checked_device(device)
        self.model = self._loaded(AutoModelForCausalLM, dtype=torch.float32).to(place)
        layers = layers_to_pack(dict(self.model.named_modules()), [])
        output = self.model.get_output_embeddings()
        paths = [path for key, module in layers.items() if module is not output for path in paths_of(key, module)]
        self.matrices = [Weights(path, matrix_at(self.model, path).weights) for path in paths]

    def cutter(self) -> Cutter:
        return Cutter(self._loaded(AutoTokenizer), getattr(self.model.config, "max_position_embeddings", CHUNK_TOKENS))

    def trial(self, wish: Format, chunks: Tensor, rounder: Rounder) -> Trial:
        formats = {m.name: substitute(wish, m.shape[-1]) if m.shape[-1] % wish.block else wish for m in self.matrices}
        targets = {path: Target(path, fmt) for path, fmt in formats.items() if fmt}
        batches = [{"input_ids": ids} for ids in torch.split(chunks, CHUNKS_AT_ONCE[self.model.device.type])]
        results, quantized = calibrated(self.model, targets, batches, rounder), copy.deepcopy(self.model)
        for path, result in results.items():
            decode_into(matrix_at(quantized, path).weights, targets[path].format, result.packed)
        counts = {matrix.name: math.prod(matrix.shape) for matrix in self.matrices}
        size = sum(results[path].packed.size if path in results else 2 * count for path, count in counts.items())
        error = relative_error((counts[path], result.error, result.energy) for path, result in results.items())
        return Trial(quantized, 8 * size / sum(counts.values()), error)

    def _loaded(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Error(f"{self.name} is no GGUF file, and transformers cannot load it: {cause}") from None
