"""What error feedback needs to know of a layer's inputs. Their moments H are the mean of x x^T.

A row whose weights miss by e changes the layer's output by e H e^T, in the mean square. That is the row's loss.
"""

from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.modules import module_of, to_host
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.groups import units_of

# Damping adds to the diagonal, which stands for inputs that the moments have not seen.
_OWN_DAMPING = 0.05  # of each column's own moment
_COMMON_DAMPING = 0.4  # of the median; a share of the mean would drown the small columns beside outliers
_LEAST_DAMPING = 1e-12  # of the largest, which keeps the gains within float32
_ROTATED_DAMPING = 1e-4  # of each rotated column's moment; float32 loses what is much smaller than a run's outliers
_MOST_STAGES = 4
_ROWS_AT_ONCE = 256  # of the moments, that are rotated


class Stage(NamedTuple):
    """Whole blocks of each row, whose scales are searched together once the earlier stages are rounded.

    With the errors e of those, its weights move by e @ carry. Then its columns are rounded in `order`: with the errors
    e of the ones before it, column j aims off by e @ gains[:, j]. Both matrices count columns as they are rounded.
    """

    blocks: Array
    order: Array  # among the stage's columns
    importance: Array  # what a column's last miss costs, given that the later columns will take up the rest
    carry: Array
    gains: Array


class Moments:
    """The heaviest columns come first. Each `unit` of neighbours is rounded at once, and each `block` in one stage.

    `losses` is about the plain columns, and all else about the stored ones, which a `rotation` has mixed.
    """

    def __init__(self, moments: Array, unit: int, block: int, rotation: int) -> None:
        xp = module_of(moments)
        diagonal = moments.diagonal().astype(np.float64)
        peak = float(diagonal.max())
        diagonal /= peak
        on_host = to_host(diagonal)
        common = max(_COMMON_DAMPING * float(np.median(on_host[on_host > 0])), _LEAST_DAMPING)
        sizes = xp.sqrt((1 + _OWN_DAMPING) * diagonal + common)
        halves = moments / (2 * peak * sizes)[:, None]
        halves = xp.divide(halves, sizes, out=halves).astype(np.float32)
        self._sizes, self._correlations = sizes.astype(np.float32), halves + halves.T
        del halves
        correlations, sizes = self._correlations, self._sizes
        if rotation > 1:
            correlations, sizes = _rotated(correlations, sizes, rotation)
            diagonal = sizes * sizes

        by_block = xp.argsort(-diagonal.reshape(-1, block).max(axis=1), kind="stable")
        blocks = [xp.sort(some) for some in xp.array_split(by_block, min(_MOST_STAGES, len(by_block)))]
        columns = [_columns_of(some, block) for some in blocks]
        heaviest = [xp.argsort(-diagonal[own].reshape(-1, unit).sum(axis=1), kind="stable") for own in columns]
        orders = [_columns_of(units, unit) for units in heaviest]
        self.order: Array = xp.concatenate([own[order] for own, order in zip(columns, orders, strict=True)])
        factor, first = _upper_factor(correlations, self.order), 0
        self.stages = []
        for some, order in zip(blocks, orders, strict=True):
            end = first + len(order)
            self.stages.append(_stage(some, order, factor[:end, first:end], sizes[self.order[:end]], unit))
            first = end
        del factor

        # Once all columns are rounded, each can aim off by the errors of all others, times `final_gains`.
        self.final_importance, damped = sizes * sizes, correlations if rotation > 1 else correlations.copy()
        xp.fill_diagonal(damped, 1)
        self.final_gains = _rescaled(_over_corners(damped, unit), sizes, sizes)
        _corners(self.final_gains, unit)[...] = 0

    def losses(self, errors: Array) -> Array:
        """For each row of errors, without damping, and up to a common factor."""
        errors = errors * self._sizes
        units = units_of(abs(errors).max(axis=1))
        errors /= units[:, None]
        losses: Array = ((errors @ self._correlations) * errors).sum(axis=1, dtype=np.float64)
        return losses * units.astype(np.float64) ** 2


def _rotated(correlations: Array, sizes: Array, rotation: int) -> tuple[Array, Array]:
    """The same for the rotated columns. Damping comes first, since a rotated column has a share of each outlier."""
    xp, moments = module_of(sizes), correlations.copy()
    xp.fill_diagonal(moments, 1)
    moments *= sizes
    moments *= sizes[:, None]
    for turned in (moments, moments.T):
        for first in range(0, len(moments), _ROWS_AT_ONCE):
            turned[first : first + _ROWS_AT_ONCE] = rotated(turned[first : first + _ROWS_AT_ONCE], rotation)
    diagonal = abs(moments.diagonal()).reshape(-1, rotation)  # the factoring refuses one that was negative
    sizes = xp.sqrt(diagonal + np.float32(_ROTATED_DAMPING) * diagonal.max(axis=1, keepdims=True)).ravel()
    moments /= sizes
    moments /= sizes[:, None]
    return moments, sizes


def _columns_of(runs: Array, length: int) -> Array:
    columns: Array = (length * runs[:, None] + module_of(runs).arange(length)).ravel()
    return columns


def _stage(blocks: Array, order: Array, factor: Array, sizes: Array, unit: int) -> Stage:
    """Takes the factor's part in the stage's columns, and the sizes of its rows. The stage's own rows come last."""
    xp, count = module_of(factor), len(order)
    earlier, own, own_sizes = factor[:-count].copy(), factor[-count:].copy(), sizes[-count:]
    carry = earlier @ xp.linalg.inv(own) if len(earlier) else earlier
    importance = xp.empty(count, np.float32)
    importance[order] = (_corners(own, unit) ** 2).sum(axis=2).ravel() * own_sizes * own_sizes
    gains = _rescaled(_over_corners(own, unit), own_sizes, own_sizes)
    return Stage(blocks, order, importance, _rescaled(carry, sizes[:-count], own_sizes), gains)


def _corners(matrix: Array, unit: int) -> Array:
    """A view of the squares along the diagonal, [units, unit, unit]."""
    rows, columns = matrix.strides
    shape, strides = (len(matrix) // unit, unit, unit), (unit * (rows + columns), rows, columns)
    corners: Array = module_of(matrix).lib.stride_tricks.as_strided(matrix, shape, strides)
    return corners


def _over_corners(matrix: Array, unit: int) -> Array:
    """Each unit's columns times the inverse of its square on the diagonal."""
    xp = module_of(matrix)
    inverses = xp.linalg.inv(_corners(matrix, unit).copy())
    columns = matrix.reshape(len(matrix), -1, unit).transpose(1, 0, 2)
    products = columns @ inverses if unit > 1 else columns * inverses  # which is the same, but faster
    result: Array = xp.ascontiguousarray(products.transpose(1, 0, 2)).reshape(matrix.shape)
    return result


def _rescaled(gains: Array, row_sizes: Array, column_sizes: Array) -> Array:
    """Turns gains between columns of size 1 into those between the real columns, in place."""
    gains *= row_sizes[:, None]
    gains /= column_sizes
    return gains


def _upper_factor(correlations: Array, order: Array) -> Array:
    """The upper triangular R for which R R^T is the damped correlations, with their columns in this order."""
    xp = module_of(correlations)
    backwards = correlations.take(order[::-1], axis=0).take(order[::-1], axis=1)
    xp.fill_diagonal(backwards, 1)
    try:
        factor: Array = xp.linalg.cholesky(backwards)[::-1, ::-1]
        if xp.isfinite(factor).all():  # CuPy raises nothing
            return factor
    except np.linalg.LinAlgError:
        pass
    raise Error("the moments cannot be a mean of x x^T, since they are not positive semidefinite")
