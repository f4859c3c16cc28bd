"""What error feedback needs to know of a layer's inputs. Their moments H are the mean of x x^T.

A row whose weights miss by e changes the layer's output by e H e^T, in the mean square. That is the row's loss.
"""

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.groups import units_of

# Damping adds to the diagonal, which stands for inputs that the moments have not seen.
_OWN_DAMPING = 0.15  # of each column's own moment; a share of the mean would drown the small ones beside outliers
_COMMON_DAMPING = 0.1  # of the median
_LEAST_DAMPING = 1e-12  # of the largest, which keeps the gains within float32


class Moments:
    """The columns are rounded `unit` at a time, in `order`.

    With the errors e of the columns before it, column j aims at its weight plus e @ gains[:, j], both counted in that
    order. What it still misses then costs `importance`, since the later columns will take up the rest.
    """

    def __init__(self, moments: Array, unit: int) -> None:
        xp, columns = module_of(moments), len(moments)
        diagonal = moments.diagonal().astype(np.float64)
        peak = float(diagonal.max())
        diagonal /= peak
        common = max(_COMMON_DAMPING * float(xp.median(diagonal[diagonal > 0])), _LEAST_DAMPING)
        sizes = xp.sqrt((1 + _OWN_DAMPING) * diagonal + common)
        correlations = moments / (2 * peak * sizes)[:, None]
        correlations /= sizes
        correlations = correlations + correlations.T
        self._sizes, self._correlations = sizes.astype(np.float32), correlations.astype(np.float32)

        heaviest_first = xp.argsort(-diagonal.reshape(-1, unit).sum(axis=1), kind="stable")
        self.order: Array = (unit * heaviest_first[:, None] + xp.arange(unit)).ravel()
        xp.fill_diagonal(correlations, 1)
        factor = _upper_factor(correlations[xp.ix_(self.order, self.order)])
        factor *= sizes[self.order, None]
        units = xp.arange(columns // unit)
        own = factor.reshape(len(units), unit, len(units), unit)[units, :, units]
        self.importance: Array = xp.empty(columns, np.float32)
        self.importance[self.order] = (own * own).sum(axis=2).ravel()
        gains = factor.reshape(columns, -1, unit).transpose(1, 0, 2) @ xp.linalg.inv(own)
        self.gains: Array = xp.ascontiguousarray(gains.transpose(1, 0, 2), np.float32).reshape(columns, columns)

    def losses(self, errors: Array) -> Array:
        """For each row of errors, without damping, and up to a common factor."""
        errors = errors * self._sizes
        units = units_of(abs(errors).max(axis=1))
        errors /= units[:, None]
        losses: Array = ((errors @ self._correlations) * errors).sum(axis=1, dtype=np.float64)
        return losses * units.astype(np.float64) ** 2


def _upper_factor(matrix: Array) -> Array:
    """The upper triangular R for which the matrix is R R^T."""
    xp = module_of(matrix)
    try:
        factor: Array = xp.ascontiguousarray(xp.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1])
        if xp.isfinite(factor).all():  # CuPy raises nothing
            return factor
    except np.linalg.LinAlgError:
        pass
    raise Error("the moments cannot be a mean of x x^T, since they are not positive semidefinite")
