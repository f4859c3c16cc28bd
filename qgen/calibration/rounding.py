"""Hands torch's tensors to the quantizer, on the CPU's cores or on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.convert.slabs import Converted, cupy_on
from qgen.runtime.verify.checks import spread
from qgen.torch.operators.backends import Stored
from qgen.torch.packed import Packed

CHUNKS_AT_ONCE = {"cpu": 2, "cuda": 8}  # in a batch
_LEAST_SHARE = 1 << 18  # of weights for a thread
_MOST_MOMENTS = 1 << 27  # entries in all threads together, each of which factors the moments for itself
_SAMPLED_ROWS = 128  # on which the error is measured


class Rounder(NamedTuple):
    device: str
    threads: int

    def pack(self, name: str, fmt: Format, weights: Tensor, moments: Tensor) -> Array:
        """Quantizes float32 [rows, columns]."""
        try:
            return (self._on_cpu if self.device == "cpu" else self._on_gpu)(fmt, weights, moments)
        except Error as error:
            raise Error(f"tensor {name}: {error}") from None

    def _on_cpu(self, fmt: Format, weights: Tensor, moments: Tensor) -> Array:
        count = max(
            1, min(self.threads, len(weights), weights.numel() // _LEAST_SHARE, _MOST_MOMENTS // moments.numel())
        )
        shares, known = np.array_split(weights.cpu().numpy(), count), moments.cpu().numpy()
        if count == 1:
            return np.asarray(fmt.quantize(shares[0], moments=known))
        with ThreadPoolExecutor(count) as pool:
            return np.concatenate(list(pool.map(lambda rows: fmt.quantize(rows, moments=known), shares)))

    def _on_gpu(self, fmt: Format, weights: Tensor, moments: Tensor) -> Array:
        """torch and CuPy each keep the memory that they have freed, so each gives it back before the other works."""
        weights, moments = (tensor.to(self.device).contiguous() for tensor in (weights, moments))
        torch.cuda.empty_cache()
        with cupy_on(self.device) as cupy:
            packed: Array = fmt.quantize(cupy.from_dlpack(weights), moments=cupy.from_dlpack(moments)).get()
            cupy.get_default_memory_pool().free_all_blocks()
        return packed


def decode_into(weights: Tensor, fmt: Format, packed: Array, factor: float = 1) -> None:
    """Overwrites a matrix or a stack of them, which is decoded on its own device."""
    stored = Stored(*Packed(fmt, packed, weights.device).operands())
    for index, matrix in enumerate(weights if weights.ndim > 2 else [weights]):
        for rows, values in stored.slabs(index, torch.float32):
            matrix[rows] = values if factor == 1 else values * factor


def measured(fmt: Format, packed: Array, aim: Tensor, moments: Tensor, factor: float = 1) -> Converted:
    """With the mean squares of the outputs' error and of the outputs, from a sample of the rows."""
    rows = spread(len(packed), _SAMPLED_ROWS)
    exact = aim[torch.from_numpy(rows)]
    missed = torch.from_numpy(fmt.dequantize(packed[rows])).to(exact) - exact
    error, energy = (float(((values @ moments) * values).sum(dim=1).mean()) for values in (missed, exact))
    size = len(packed) * factor**2
    return Converted(packed, max(error, 0) * size, max(energy, 0) * size)
