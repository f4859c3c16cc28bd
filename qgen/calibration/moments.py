"""Sums what the quantizer must know of a matrix's inputs, and aims the weights at the original model's outputs.

The inputs x come through the matrices that are quantized already, and so differ from the original model's. The weights
that best give the original outputs from them are W + D (H + damping)^-1, where H is the mean of x x^T, and the drift D
is the mean of (the original output - W x) x^T.
"""

import torch
from torch import Tensor

from qgen.codegen.errors import Error

_PANEL = 512  # columns; H is symmetric, so only the panels on and below its diagonal are summed
_PRIOR_TOKENS = 1 / 8  # for each column: the importance counts as much as so many tokens
_OWN_DAMPING, _COMMON_DAMPING = 0.15, 0.1  # of each column's own moment, and of the median
_HUGE_INPUT, _LEAST_SIZE = 10, 0.5  # in squares, over the median token's


class Sums:
    """Over the tokens that reach some matrices with the same inputs. `weights` are theirs, one below the other."""

    def __init__(self, weights: Tensor, has_lag: bool = False) -> None:
        self.weights, self.tokens = weights, 0.0
        rows, columns = weights.shape
        self._squares = torch.zeros(columns, columns, device=weights.device)
        # A tall matrix's drift is cheaper to sum before the weights are applied.
        self._is_tall = rows > columns and not has_lag
        self._drift = torch.zeros(columns if self._is_tall else rows, columns, device=weights.device)

    def add_to_stream(self, x: Tensor, original: Tensor, stream: Tensor, original_stream: Tensor) -> None:
        """As `add`, where the outputs are added to a residual stream, which each model has in its own version.

        All that reads the stream divides it by its size, so an error counts less in a token whose stream is large, or
        is about to become so through a huge input.
        """
        x, original, stream, original_stream = (t.to(self._squares) for t in (x, original, stream, original_stream))
        sizes = torch.maximum(_relative_squares(original_stream), _relative_squares(original) / _HUGE_INPUT)
        shares = sizes.clamp(min=_LEAST_SIZE).rsqrt()
        self.add(shares * x, shares * original, shares * (original_stream - stream))

    def add(self, x: Tensor, original: Tensor | None = None, lag: Tensor | None = None) -> None:
        """Adds the inputs [tokens, columns], and those that the original model has in their place.

        If the outputs are added to a residual stream, `lag` is the original model's stream less the quantized one's.
        """
        x = x.to(self._squares)
        self.tokens += len(x)
        for start in range(0, x.shape[1], _PANEL):
            end = start + _PANEL
            self._squares[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        if original is None:
            return
        missed = original.to(x) - x
        if not self._is_tall:
            missed = missed @ self.weights.float().T
            missed = missed if lag is None else missed + lag
        self._drift.addmm_(missed.T, x)

    def finish(self, name: str, importance: Tensor | None, extra: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The weights to aim at, and the moments. `extra` is added to the moments. The sums are used up.

        The fewer the tokens, the nearer the moments stay to a diagonal matrix: the importance, or their own diagonal.
        """
        moments, weights = self._squares.tril_(), self.weights.float()
        moments += moments.tril(-1).T
        if not (moments.isfinite().all() and self._drift.isfinite().all()):
            raise Error(f"the inputs or weights of {name} hold a NaN or an infinity, or are too large")
        prior_tokens = _PRIOR_TOKENS * len(moments)
        moments.diagonal().add_(prior_tokens * self._prior(importance))
        moments /= self.tokens + prior_tokens
        if extra is not None:
            moments += extra
        if not self._drift.any():
            return weights, moments
        shift = _solved(moments, self._drift / (self.tokens + prior_tokens))
        return torch.addmm(weights, weights, shift) if self._is_tall else weights + shift, moments

    def _prior(self, importance: Tensor | None) -> Tensor:
        """A diagonal of the size of the moments' own."""
        own = self._squares.diagonal() / max(self.tokens, 1)
        if importance is None or not importance.any():
            return own if own.any() else torch.ones_like(own)
        importance = importance.to(own)
        return importance * (own.mean() / importance.mean()) if own.any() else importance


def _relative_squares(values: Tensor) -> Tensor:
    """Each token's squared size over the median token's, as [tokens, 1]."""
    squares = values.square().sum(dim=1, keepdim=True)
    return squares / squares.median().clamp(min=1e-30)


def _solved(moments: Tensor, drift: Tensor) -> Tensor:
    """drift (moments + damping)^-1. The columns are scaled to one size first, for which float32 is enough."""
    diagonal = moments.diagonal()
    sizes = ((1 + _OWN_DAMPING) * diagonal + _COMMON_DAMPING * diagonal[diagonal > 0].median()).sqrt()
    correlations = (moments / sizes).div_(sizes[:, None]).fill_diagonal_(1)
    return torch.cholesky_solve((drift / sizes).T, torch.linalg.cholesky(correlations)).T / sizes
