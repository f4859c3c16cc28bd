"""The product that gives a model's logits, in float32.

Its input can have outliers. Some kernels round tokens to int8 with one scale for 32 values, and an outlier would then
leave its neighbours few levels. This module keeps the outliers away from those kernels.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from qgen.runtime.problem import Problem
from qgen.runtime.weights import Weights
from qgen.torch.operators.backends import Stored, multiply

_INT8_GROUP = 32  # values of a token that share a scale
_MOST_SPLIT_TOKENS = 128  # for more, decoding the weights once is less work than multiplying each token twice
_SLAB_ROWS = 8192  # so that a slab's logits are a small part of the whole


def float32_logits(x: Tensor, weights: Stored, bias: Tensor | None) -> Tensor:
    x, bias = x.float(), None if bias is None else bias.float()
    tokens = math.prod(x.shape[:-1])
    fits = tokens > 0 and x.shape[-1:] == weights.shape[-1:]  # if not, `multiply` has the answer or the refusal
    if not (fits and weights.runs_kernels and _is_rounded_to_int8(weights.weights(), tokens)):
        return multiply(x, None, weights, bias)
    y = _with_peaks_apart(x, weights) if tokens <= _MOST_SPLIT_TOKENS else _with_decoded_weights(x, weights)
    return y if bias is None else y.add_(bias)


@lru_cache(maxsize=4096)
def _is_rounded_to_int8(weights: Weights, tokens: int) -> bool:
    return weights.device.plan(Problem(weights.format, weights.rows, weights.columns, tokens)).int8


def _with_peaks_apart(x: Tensor, weights: Stored) -> Tensor:
    """Each group's largest value goes into a token of its own.

    One product takes both halves, so the weights are read once. With twice the tokens it may get another kernel, which
    need not round to int8 at all; the sum of the halves is right on any.
    """
    sizes = torch.unflatten(x, -1, (-1, math.gcd(x.shape[-1], _INT8_GROUP))).abs()
    peaks = x * (sizes == sizes.amax(dim=-1, keepdim=True)).flatten(-2)
    return multiply(torch.stack([peaks, x - peaks]), None, weights, None).sum(dim=0)


def _with_decoded_weights(x: Tensor, weights: Stored) -> Tensor:
    """Multiplies by one slab of float16 weights at a time. Each token is scaled into the range of float16."""
    tokens = x.reshape(-1, x.shape[-1])
    scales = tokens.abs().amax(dim=-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    scaled, y = (tokens / scales).half(), x.new_empty(*x.shape[:-1], weights.shape[0])
    for rows, slab in weights.slabs(0, torch.float16, most_rows=_SLAB_ROWS):
        torch.mul(torch.mm(scaled, slab.T, out_dtype=torch.float32), scales, out=y.view(len(tokens), -1)[:, rows])
    return y
